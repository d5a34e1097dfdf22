// Builds a program from operations written as in torch: it applies the promotion rules, makes
// every conversion explicit and merges repeated work.
#pragma once

#include <functional>
#include <initializer_list>
#include <map>

#include "program/program.h"

namespace singe {

class Builder;

struct Value {
  Builder* builder;
  NodeId node;
  // The dtype that torch would give it. The node of a computed half is float32, not yet rounded.
  DType dtype;
  Kind kind;
};

class Builder {
 public:
  explicit Builder(DType default_float = DType::F32) : default_float_(default_float) {}

  Value input(ProgramInput input);
  Value real(double number);
  Value integer(int64_t number);
  Value boolean(bool truth);

  Value cast(Value value, DType dtype);
  // `dims` are those of a reduction or a gather.
  Value apply(Op op, std::span<const Value> arguments, DimMask dims = 0);
  Value apply(Op op, std::initializer_list<Value> arguments, DimMask dims = 0) {
    return apply(op, std::span(arguments.begin(), arguments.size()), dims);
  }

  std::optional<double> constant_of(Value value) const;

  // As torch.result_type.
  DType common_dtype(std::span<const Value> values) const;
  DType floating(DType dtype) const { return is_in(dtype, kIntegral) ? default_float_ : dtype; }

  // `value` as an argument of an operation that runs in `dtype`.
  Value promoted(Value value, DType dtype, Numbers numbers = Numbers::kRounded);

  // Copies a program in, reading `inputs`, and returns the value of each of its nodes. `edit` may
  // change each node first, whose arguments are already those of the copy.
  std::vector<Value> replay(const Program& program, std::span<const Value> inputs,
                            const std::function<void(NodeId, Node&)>& edit = nullptr);

  void output(Value value, DimMask squeezed = 0);

  // The program so far, with none of what `intern` works out.
  const Program& draft() const { return program_; }
  const Program& finish() { return intern(std::move(program_)); }

 private:
  NodeId emit(const Node& node);
  NodeId convert(NodeId node, DType dtype);
  Value choose(Value condition, Value a, Value b);
  Value reduce(Op op, std::span<const Value> arguments, DimMask dims);
  Value gather(Op op, Value table, Value index, DimMask dim);  // in gathers.cpp
  NodeId order_of_norm(Value order) const;

  DType default_float_;
  Program program_;
  std::map<Node, NodeId> emitted_;
};

// Throws Unsupported unless `dtype` is in one of the categories.
void require_category(std::string_view operation, DType dtype, int categories);

// Throws unless `Op::norm` can take this order.
void require_general_order(double order);

template <class... Values>
Value apply(Op op, Value first, Values... rest) {
  return first.builder->apply(op, {first, rest...});
}

inline Value reduce(Op op, Value value, DimMask dims) {
  return value.builder->apply(op, {value}, dims);
}

}  // namespace singe
