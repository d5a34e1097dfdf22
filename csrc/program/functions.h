// Everything that a program's text or an op may name: the operations, the functions composed of
// them, and the reductions.
#pragma once

#include "program/builder.h"

namespace singe {

struct Function {
  std::string_view name;
  int arity;
  Op op = Op::input;
  Value (*compose)(Builder&, std::span<const Value>) = nullptr;  // or else it is just `op`

  Value operator()(Builder& builder, std::span<const Value> arguments) const {
    return compose ? compose(builder, arguments) : builder.apply(op, arguments);
  }
};

struct Reduction {
  std::string_view name;
  Combiner combiner;
  // From an element to what the combiner takes.
  Value (*prepare)(Value);
  // The result's dtype, unless the caller names one.
  enum Result { kSame, kWidened, kFloating, kTruth, kPosition } result;
  int accepts;

  // Ends the program with this reduction of `value`.
  void operator()(Value value, std::optional<DType> dtype, double order) const;
  bool takes_order() const { return combiner == Combiner::norm; }
};

// Null if there is none of that name.
const Function* function_named(std::string_view name);
const Reduction* reduction_named(std::string_view name);

// Whether the reduction of no elements has a value.
bool has_identity(const ProgramOutput& output);

}  // namespace singe
