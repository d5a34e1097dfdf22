#include "program/functions.h"

#include <algorithm>
#include <cmath>

#include "support/refusal.h"

namespace singe {
namespace {

using Arguments = std::span<const Value>;

Value square(Value x) { return apply(Op::mul, x, x); }
Value truth(Value x) { return x.builder->cast(x, DType::Bool); }

template <Op kOp>
Value logical(Builder&, Arguments x) {
  return apply(kOp, truth(x[0]), truth(x[1]));
}

template <Op kActivation>
Value gated(Builder& builder, Arguments x) {
  const DType dtype = builder.common_dtype(x);
  return apply(Op::mul, apply(kActivation, builder.promoted(x[0], dtype)), x[1]);
}

// `a + alpha * b`, where `alpha` has no say in the dtype.
template <Op kOp>
Value scaled(Builder& builder, Arguments x) {
  const DType dtype = apply(kOp, x[0], x[1]).dtype;
  const auto widened = [&](Value v) { return builder.promoted(v, dtype, Numbers::Precise); };
  const Value alpha = kOp == Op::sub ? apply(Op::neg, widened(x[2])) : widened(x[2]);
  return apply(Op::fma, alpha, widened(x[1]), widened(x[0]));
}

Value clamp(Builder& builder, Arguments x) {
  const Value value = builder.promoted(x[0], builder.common_dtype(x));
  require_category("clamp", value.dtype, kNumeric);
  const Value raised = apply(Op::clamp_min, value, builder.promoted(x[1], value.dtype));
  return apply(Op::clamp_max, raised, builder.promoted(x[2], value.dtype));
}

Value masked_fill(Builder& builder, Arguments x) {
  Value filled = apply(Op::where, x[1], builder.cast(x[2], x[0].dtype), x[0]);
  filled.kind = std::max(x[0].kind, x[1].kind);
  return filled;
}

const std::vector<Function>& functions() {
  static const auto& table = *[] {
    auto* all = new std::vector<Function>{
        {"square",
         1,
         {},
         [](Builder& b, Arguments x) { return apply(Op::pow, x[0], b.integer(2)); }},
        {"squared_difference",
         2,
         {},
         [](Builder&, Arguments x) { return square(apply(Op::sub, x[0], x[1])); }},
        {"add_scaled", 3, {}, scaled<Op::add>},
        {"sub_scaled", 3, {}, scaled<Op::sub>},
        {"clamp", 3, {}, clamp},
        {"masked_fill", 3, {}, masked_fill},
        {"logical_and", 2, {}, logical<Op::bitwise_and>},
        {"logical_or", 2, {}, logical<Op::bitwise_or>},
        {"logical_xor", 2, {}, logical<Op::bitwise_xor>},
        {"logical_not",
         1,
         {},
         [](Builder&, Arguments x) { return apply(Op::bitwise_not, truth(x[0])); }},
        {"swiglu", 2, {}, gated<Op::silu>},
        {"geglu", 2, {}, gated<Op::gelu>},
        {"geglu_tanh", 2, {}, gated<Op::gelu_tanh>},
    };
    for (const OpTraits& row : kOperations) {
      if (row.typing != Typing::Leaf) all->push_back({row.name, row.arity, Op(&row - kOperations)});
    }
    return all;
  }();
  return table;
}

Value unchanged(Value x) { return x; }

template <int kReplacement>
Value without_nan(Value x) {
  if (!is_in(x.dtype, kFloat)) return x;
  return apply(Op::where, apply(Op::isnan, x), x.builder->integer(kReplacement), x);
}

constexpr Reduction kReductions[] = {
    {"sum", Combiner::sum, unchanged, Reduction::kWidened, kReal | kComplex},
    {"mean", Combiner::mean, unchanged, Reduction::kSame, kFloat},
    {"prod", Combiner::prod, unchanged, Reduction::kWidened, kReal},
    {"amax", Combiner::amax, unchanged, Reduction::kSame, kReal},
    {"amin", Combiner::amin, unchanged, Reduction::kSame, kReal},
    {"any", Combiner::any, truth, Reduction::kTruth, kReal},
    {"all", Combiner::all, truth, Reduction::kTruth, kReal},
    {"argmax", Combiner::argmax, unchanged, Reduction::kPosition, kNumeric},
    {"argmin", Combiner::argmin, unchanged, Reduction::kPosition, kNumeric},
    {"logsumexp", Combiner::logsumexp, unchanged, Reduction::kFloating, kReal},
    {"vector_norm", Combiner::norm, [](Value x) { return apply(Op::abs, x); }, Reduction::kSame,
     kFloat},
    {"nansum", Combiner::sum, without_nan<0>, Reduction::kWidened, kReal},
    {"nanprod", Combiner::prod, without_nan<1>, Reduction::kWidened, kReal},
    {"sum_square", Combiner::sum, square, Reduction::kWidened, kReal},
};

template <class Table>
auto find_named(const Table& table, std::string_view name) {
  const auto found = std::ranges::find_if(table, [&](const auto& row) { return row.name == name; });
  return found == std::end(table) ? nullptr : &*found;
}

// Most norms are a plainer reduction of the magnitudes.
void reduce_norm(Value magnitude, DType dtype, double order) {
  Builder& builder = *magnitude.builder;
  if (std::isnan(order)) throw Refusal("expected a number for the order of a norm, but got nan");
  if (order == 0) {
    // A zero counts as itself, which gives the count a derivative, of zero, as torch's has.
    builder.reduce(Combiner::sum, apply(Op::where, magnitude, builder.integer(1), magnitude),
                   dtype);
  } else if (order == 1) {
    builder.reduce(Combiner::sum, magnitude, dtype);
  } else if (std::isinf(order)) {
    builder.reduce(order > 0 ? Combiner::amax : Combiner::amin, magnitude, dtype);
  } else {
    builder.reduce(Combiner::norm, magnitude, dtype, order);
  }
}

}  // namespace

void Reduction::operator()(Value value, std::optional<DType> dtype, double order) const {
  Builder& builder = *value.builder;
  require_category(name, value.dtype, accepts);
  DType natural = value.dtype;
  if (result == kWidened && is_in(value.dtype, kIntegral)) {
    // torch gives int64 for all of them. The unsigned ones that it lacks follow NumPy.
    const bool wide_unsigned = is_in(value.dtype, kUnsigned) && value.dtype != DType::U8;
    natural = wide_unsigned ? DType::U64 : DType::I64;
    value = builder.cast(value, natural);
  } else if (result == kFloating) {
    natural = builder.floating(value.dtype);
    value = builder.promoted(value, natural);
  } else if (result == kTruth) {
    natural = value.dtype == DType::U8 ? DType::U8 : DType::Bool;
  } else if (result == kPosition) {
    natural = DType::I64;
  }
  if (takes_order()) return reduce_norm(prepare(value), dtype.value_or(natural), order);
  builder.reduce(combiner, prepare(value), dtype.value_or(natural));
}

const Function* function_named(std::string_view name) { return find_named(functions(), name); }
const Reduction* reduction_named(std::string_view name) { return find_named(kReductions, name); }

bool has_identity(const ProgramOutput& output) {
  const Combiner combiner = output.combiner;
  if (combiner == Combiner::norm) return output.order > 0;
  return combiner != Combiner::amax && combiner != Combiner::amin && !finds_position(combiner);
}

}  // namespace singe
