#include "program/builder.h"

#include <algorithm>
#include <bit>

#include "support/refusal.h"

namespace singe {
namespace {

Kind strongest_kind(std::span<const Value> values) {
  return std::ranges::max(values, {}, &Value::kind).kind;
}

}  // namespace

void require_category(std::string_view operation, DType dtype, int categories) {
  if (is_in(dtype, categories)) return;
  std::string expected;
  for (const auto& [category, name] : {std::pair(kBool, "bool"), std::pair(kInteger, "integer"),
                                       std::pair(kFloat, "floating-point")}) {
    if (categories & category) expected += (expected.empty() ? "" : " or ") + std::string(name);
  }
  throw Unsupported("expected " + expected + " operands for " + std::string(operation) +
                    ", but got " + std::string(traits(dtype).name));
}

NodeId Builder::emit(const Node& node) {
  const auto [entry, is_new] = emitted_.try_emplace(node, program_.nodes.size());
  if (is_new) program_.nodes.push_back(node);
  return entry->second;
}

NodeId Builder::convert(NodeId node, DType dtype) {
  return program_.nodes[node].dtype == dtype ? node : emit({Op::cast, dtype, {node}});
}

Value Builder::input(ProgramInput input) {
  const NodeId node = emit({Op::input, input.dtype, {}, int64_t(program_.inputs.size())});
  program_.inputs.push_back(input);
  return {this, node, input.dtype, std::min(input.kind, Kind::tensor)};
}

Value Builder::real(double number) {
  const NodeId node = emit({Op::constant, DType::F64, {}, std::bit_cast<int64_t>(number)});
  return {this, node, DType::F64, Kind::number};
}

Value Builder::integer(int64_t number) {
  return {this, emit({Op::constant, DType::I64, {}, number}), DType::I64, Kind::number};
}

Value Builder::boolean(bool truth) {
  return {this, emit({Op::constant, DType::Bool, {}, truth}), DType::Bool, Kind::number};
}

Value Builder::cast(Value value, DType dtype) {
  return {this, convert(value.node, dtype), dtype, std::max(value.kind, Kind::scalar)};
}

DType Builder::common_dtype(std::span<const Value> values) const {
  std::optional<DType> common;
  for (const Kind kind : {Kind::tensor, Kind::scalar, Kind::number}) {
    std::optional<DType> of_kind;
    for (const Value& value : values) {
      if (value.kind != kind) continue;
      DType dtype = value.dtype;
      if (kind == Kind::number && dtype == DType::F64) dtype = default_float_;
      if (kind == Kind::number && dtype == DType::C128) dtype = promote(default_float_, DType::C32);
      of_kind = promote(of_kind.value_or(dtype), dtype);
    }
    if (of_kind) common = common ? promote_weak(*common, *of_kind) : *of_kind;
  }
  return *common;
}

Value Builder::promoted(Value value, DType dtype, Numbers numbers) {
  const bool rounds = value.kind == Kind::tensor || numbers == Numbers::Rounded;
  const NodeId node = rounds && value.dtype != dtype ? convert(value.node, dtype) : value.node;
  return {this, convert(node, computed(dtype)), dtype, std::max(value.kind, Kind::scalar)};
}

Value Builder::choose(Value condition, Value a, Value b) {
  const DType dtype = common_dtype(std::array{a, b});
  if (a.dtype != dtype) a = cast(a, dtype);
  if (b.dtype != dtype) b = cast(b, dtype);
  // Stored values pass through bit for bit. Only beside a computed one do they widen.
  const bool stored =
      program_.nodes[a.node].dtype == dtype && program_.nodes[b.node].dtype == dtype;
  const DType held = stored ? dtype : computed(dtype);
  const NodeId node =
      emit({Op::where,
            held,
            {convert(condition.node, DType::Bool), convert(a.node, held), convert(b.node, held)}});
  return {this, node, dtype, std::max({condition.kind, a.kind, b.kind, Kind::scalar})};
}

Value Builder::apply(Op op, std::span<const Value> arguments) {
  if (op == Op::where) return choose(arguments[0], arguments[1], arguments[2]);
  if (op == Op::pow && arguments[1].kind == Kind::number) op = Op::pow_number;
  const OpTraits& row = traits(op);
  DType dtype = common_dtype(arguments);
  require_category(row.name, dtype, row.accepts);
  if (op == Op::sub) {
    for (const Value& argument : arguments) require_category(row.name, argument.dtype, kNumeric);
  }
  if (row.typing == Typing::Floating) dtype = floating(dtype);

  Node node = {op, row.typing == Typing::Predicate ? DType::Bool : computed(dtype)};
  for (int a = 0; a < row.arity; ++a)
    node.args[a] = promoted(arguments[a], dtype, row.numbers).node;
  return {this, emit(node), row.typing == Typing::Predicate ? DType::Bool : dtype,
          std::max(strongest_kind(arguments), Kind::scalar)};
}

std::vector<Value> Builder::replay(const Program& program, std::span<const Value> inputs) {
  std::vector<Value> values;
  for (Node node : program.nodes) {
    for (int a = 0; a < traits(node.op).arity; ++a) node.args[a] = values[node.args[a]].node;
    const NodeId id = node.op == Op::input ? inputs[node.payload].node : emit(node);
    values.push_back({this, id, node.dtype, Kind::tensor});
  }
  return values;
}

void Builder::output(Value value) {
  program_.outputs.push_back({convert(value.node, value.dtype), value.dtype});
}

void Builder::reduce(Combiner combiner, Value value, DType result, double order) {
  // A register holds 32 bits, and narrower integers would be cut to size after every step.
  const bool narrow = is_in(value.dtype, kIntegral) && size_of(value.dtype) < 4;
  const NodeId node = convert(value.node, narrow ? DType::I32 : computed(value.dtype));
  program_.outputs.push_back({node, result, combiner, order});
}

}  // namespace singe
