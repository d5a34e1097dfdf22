#include "program/builder.h"

#include <algorithm>
#include <bit>
#include <cmath>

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

void require_general_order(double order) {
  if (order != 0 && std::isfinite(order)) return;
  throw Refusal(std::string("expected a number for the order of a norm, but got ") +
                (std::isnan(order) ? "nan" : "0 or an infinity, which only a constant may be"));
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
  const NodeId node = emit({Op::input, input.dtype, {}, program_.inputs.size()});
  program_.inputs.push_back(input);
  return {this, node, input.dtype, std::min(input.kind, Kind::tensor)};
}

Value Builder::real(double number) {
  const NodeId node = emit({Op::constant, DType::F64, {}, std::bit_cast<uint64_t>(number)});
  return {this, node, DType::F64, Kind::number};
}

Value Builder::integer(int64_t number) {
  return {this, emit({Op::constant, DType::I64, {}, uint64_t(number)}), DType::I64, Kind::number};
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
  const bool rounds = value.kind == Kind::tensor || numbers == Numbers::kRounded;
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

std::optional<double> Builder::constant_of(Value value) const {
  const Node& node = program_.nodes[value.node];
  return node.op == Op::constant ? std::optional(constant_value(node)) : std::nullopt;
}

// The planner picks a kernel by the order, so the host must know it.
NodeId Builder::order_of_norm(Value order) const {
  const Node& node = program_.nodes[order.node];
  const bool is_number = node.op == Op::input && program_.inputs[node.payload].kind == Kind::number;
  if (node.dtype != DType::F64 || (node.op != Op::constant && !is_number))
    throw Refusal("expected a float64 constant or number for the order of a norm");
  if (node.op == Op::constant) require_general_order(constant_value(node));
  return order.node;
}

Value Builder::reduce(Op op, std::span<const Value> arguments, DimMask dims) {
  const Operation& row = traits(op);
  Value x = arguments[0];
  require_category(row.name, x.dtype, row.accepts);
  const bool keeps_bytes = row.typing == Typing::kTruthReduction && x.dtype == DType::U8;
  if (row.typing == Typing::kAccumulation && is_in(x.dtype, kIntegral)) {
    // torch gives int64 for all of them. The unsigned ones that it lacks follow NumPy.
    x = cast(x, is_in(x.dtype, kUnsigned) && x.dtype != DType::U8 ? DType::U64 : DType::I64);
  }
  if (row.typing == Typing::kFloatingReduction) x = promoted(x, floating(x.dtype));
  if (row.typing == Typing::kTruthReduction) x = cast(x, DType::Bool);
  if (row.composite) return row.composite(std::array{x, arguments.back()}, dims);

  const DType dtype = row.typing == Typing::kArgReduction ? DType::I64 : x.dtype;
  const NodeId order = op == Op::norm ? order_of_norm(arguments[1]) : 0;
  const NodeId node =
      emit({op, computed(dtype), {convert(x.node, computed(x.dtype)), order}, dims});
  const Value result = {this, node, dtype, std::max(x.kind, Kind::scalar)};
  return keeps_bytes ? cast(result, DType::U8) : result;
}

Value Builder::apply(Op op, std::span<const Value> arguments, DimMask dims) {
  if (op == Op::pow && arguments[1].kind == Kind::number) op = Op::pow_number;
  const Operation& row = traits(op);
  if (row.reduces()) return reduce(op, arguments, dims);
  if (row.gathers()) return gather(op, arguments[0], arguments[1], dims);
  if (row.composite) return row.composite(arguments, 0);
  if (row.typing == Typing::kSelection) return choose(arguments[0], arguments[1], arguments[2]);
  if (row.typing == Typing::kIdentity) {
    const NodeId first = arguments[0].node, second = row.arity > 1 ? arguments[1].node : 0;
    const NodeId node = emit({op, program_.nodes[first].dtype, {first, second}});
    return {this, node, arguments[0].dtype, strongest_kind(arguments)};
  }
  DType dtype = common_dtype(arguments);
  require_category(row.name, dtype, row.accepts);
  if (op == Op::sub) {
    for (const Value& argument : arguments) require_category(row.name, argument.dtype, kNumeric);
  }
  if (row.typing == Typing::kFloating) dtype = floating(dtype);

  Node node = {op, row.typing == Typing::kPredicate ? DType::Bool : computed(dtype)};
  for (int a = 0; a < row.arity; ++a)
    node.args[a] = promoted(arguments[a], dtype, row.numbers).node;
  return {this, emit(node), row.typing == Typing::kPredicate ? DType::Bool : dtype,
          std::max(strongest_kind(arguments), Kind::scalar)};
}

std::vector<Value> Builder::replay(const Program& program, std::span<const Value> inputs,
                                   const std::function<void(NodeId, Node&)>& edit) {
  std::vector<Value> values;
  for (Node node : program.nodes) {
    for (int a = 0; a < traits(node.op).arity; ++a) node.args[a] = values[node.args[a]].node;
    if (node.op == Op::input) node = program_.nodes[inputs[node.payload].node];
    if (edit) edit(values.size(), node);
    const NodeId id = emit(node);
    values.push_back({this, id, node.dtype, Kind::tensor});
  }
  return values;
}

void Builder::output(Value value, DimMask squeezed) {
  program_.outputs.push_back({convert(value.node, value.dtype), value.dtype, squeezed});
}

}  // namespace singe
