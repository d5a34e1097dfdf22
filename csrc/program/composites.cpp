#include "program/composites.h"

#include <algorithm>
#include <cmath>

#include "support/refusal.h"

namespace singe {

Value truth(Value x) { return x.builder->cast(x, DType::Bool); }

Value gated(Op activation, Value gate, Value up) {
  Builder& builder = *gate.builder;
  const DType dtype = builder.common_dtype(std::array{gate, up});
  return apply(Op::mul, apply(activation, builder.promoted(gate, dtype)), up);
}

Value scaled(Op op, Value a, Value b, Value alpha) {
  const DType dtype = apply(op, a, b).dtype;
  const auto widened = [&](Value x) { return a.builder->promoted(x, dtype, Numbers::kPrecise); };
  const Value factor = op == Op::sub ? apply(Op::neg, widened(alpha)) : widened(alpha);
  return apply(Op::fma, factor, widened(b), widened(a));
}

Value clamped(Value x, Value min, Value max) {
  Builder& builder = *x.builder;
  x = builder.promoted(x, builder.common_dtype(std::array{x, min, max}));
  require_category("clamp", x.dtype, kNumeric);
  const Value raised = apply(Op::clamp_min, x, builder.promoted(min, x.dtype));
  return apply(Op::clamp_max, raised, builder.promoted(max, x.dtype));
}

Value filled(Value x, Value mask, Value value) {
  Value result = apply(Op::where, mask, x.builder->cast(value, x.dtype), x);
  result.kind = std::max(x.kind, mask.kind);
  return result;
}

Value nan_replaced(Value x, int replacement) {
  if (!is_in(x.dtype, kFloat)) return x;
  return apply(Op::where, apply(Op::isnan, x), x.builder->integer(replacement), x);
}

// Most norms are a plainer reduction of the magnitudes.
Value vector_norm(Value x, Value order, DimMask dims) {
  Builder& builder = *x.builder;
  const Value magnitude = apply(Op::abs, x);
  const std::optional<double> known = builder.constant_of(order);
  // A zero counts as itself, which gives the count a derivative, of zero, as torch's has.
  if (known == 0)
    return reduce(Op::sum, apply(Op::where, magnitude, builder.integer(1), magnitude), dims);
  if (known == 1) return reduce(Op::sum, magnitude, dims);
  if (known && std::isinf(*known)) return reduce(known > 0 ? Op::amax : Op::amin, magnitude, dims);
  return builder.apply(Op::norm, {magnitude, known ? builder.real(*known) : order}, dims);
}

}  // namespace singe
