#include "program/partials.h"

#include <numbers>

#include "program/algebra.h"

namespace singe {

using namespace algebra;

namespace {

Value indicator(Value condition, Value like) { return like.builder->cast(condition, like.dtype); }

}  // namespace

Value zero_like(Value g) { return where(g.builder->boolean(false), g, 0.0); }

Value power_partial(Op op, const Partial& p) {
  const Value base = p.a, exponent = p.b;
  if (p.first)
    return where(equal(exponent, 0), 0.0, p.g * exponent * apply(op, base, exponent - 1));
  return p.g * where(equal(base, 0) & (exponent >= 0), 0.0, p.y * apply(Op::log, base));
}

Value atan2_partial(const Partial& p) {
  const Value radius = p.a * p.a + p.b * p.b;
  return where(equal(radius, 0), 0.0, (p.first ? p.g * p.b : -p.g * p.a) / radius);
}

// Ties share the gradient, as in torch.
Value extreme_partial(const Partial& p) {
  const Value ties = indicator(equal(p.a, p.y), p.a);
  return p.g / reduce(Op::sum, ties, p.dims) * ties;
}

Value norm_partial(const Partial& p) {
  Builder& builder = *p.a.builder;
  const Value flat = equal(p.a, 0) | equal(p.y, 0);
  const Value ratio = where(flat, 1.0, p.a) / where(flat, 1.0, p.y);
  const Value slope = builder.constant_of(p.b) == 2
                          ? ratio
                          : apply(Op::pow_number, ratio, builder.cast(p.b - 1, ratio.dtype));
  return where(flat, 0.0, p.g * slope);
}

Value gate_slope(Value inner, Value x_times_inner_slope) {
  const Value gate = apply(Op::sigmoid, inner);
  return gate * (1 + x_times_inner_slope * (1 - gate));
}

Value gelu_slope(Value x) {
  constexpr double kDensityAtZero = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  const Value cumulative = 0.5 * (1 + apply(Op::erf, x * (1 / std::numbers::sqrt2)));
  return cumulative + x * kDensityAtZero * apply(Op::exp, -0.5 * x * x);
}

Value gelu_tanh_slope(Value x) {
  constexpr double kScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  // The slope is 0 or 1 long before these bounds, and the cube must stay finite.
  x = where(x < -30, -30.0, where(x > 30, 30.0, x));
  const Value linear = kScale * x, cubic = linear * (0.044715 * x * x);
  return gate_slope(linear + cubic, linear + 3 * cubic);
}

// With zeros among the factors, dividing the product by `x` fails.
Value product_of_others(Value x, DimMask dims) {
  const Value is_zero = equal(x, 0), zeros = indicator(is_zero, x);
  const Value other_zeros = reduce(Op::sum, zeros, dims) - zeros;
  const Value factor = where(is_zero, 1.0, x), rest = reduce(Op::prod, factor, dims);
  // Zero, but with a derivative, which makes this rule right to second order. It is NaN if a factor
  // is not finite.
  const Value vanishing = reduce(Op::sum, x * zeros, dims);
  const Value zero =
      where(equal(other_zeros, 1), vanishing - where(is_zero, x, 0.0), vanishing * 0);
  // A zero wins over finite factors, even if their product overflows.
  const Value vanished = where(apply(Op::isfinite, rest), rest, 1.0) * zero;
  return where(equal(other_zeros, 0), rest, vanished) / factor;
}

}  // namespace singe
