#include "program/partials.h"

#include <numbers>
#include <stdexcept>

#include "program/algebra.h"

namespace singe {
namespace {

using namespace algebra;

// Zero, but still of the seed's shape, and not NaN for an infinite seed.
Value nothing(Value seed) { return where(seed.builder->boolean(false), seed, 0.0); }

// Equal arguments share the gradient, as in torch.
Value extremum(Value seed, Value own, Value other, Op loses) {
  return where(apply(loses, own, other), 0.0, where(equal(own, other), seed * 0.5, seed));
}

Value power(Op op, int which, Value seed, Value base, Value exponent, Value result) {
  if (which == 0)
    return where(equal(exponent, 0), 0.0, seed * exponent * apply(op, base, exponent - 1));
  return seed * where(equal(base, 0) & (exponent >= 0), 0.0, result * apply(Op::log, base));
}

Value gelu_slope(Value x) {
  constexpr double kDensityAtZero = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  const Value cumulative = 0.5 * (1 + apply(Op::erf, x * (1 / std::numbers::sqrt2)));
  return cumulative + x * kDensityAtZero * apply(Op::exp, -0.5 * x * x);
}

// Of x * sigmoid(inner), which both silu and the tanh form of gelu are.
Value gate_slope(Value inner, Value x_times_inner_slope) {
  const Value gate = apply(Op::sigmoid, inner);
  return gate * (1 + x_times_inner_slope * (1 - gate));
}

Value gelu_tanh_slope(Value x) {
  constexpr double kScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  // The slope is 0 or 1 long before these bounds, and the cube must stay finite.
  x = where(x < -30, -30.0, where(x > 30, 30.0, x));
  const Value linear = kScale * x, cubic = linear * (0.044715 * x * x);
  return gate_slope(linear + cubic, linear + 3 * cubic);
}

Value indicator(Value condition, Value like) { return like.builder->cast(condition, like.dtype); }

// With zeros among the factors, dividing the product by `x` fails. `zeros` counts them, `rest` is
// the product of the others, and `vanishing` is their sum: zero, but with a derivative, which makes
// this rule right to second order. It is NaN if a factor is not finite.
Value product_of_others(Value x, Value zeros, Value rest, Value vanishing) {
  const Value is_zero = equal(x, 0), other_zeros = zeros - indicator(is_zero, x);
  const Value zero =
      where(equal(other_zeros, 1), vanishing - where(is_zero, x, 0.0), vanishing * 0);
  // A zero wins over finite factors, even if their product overflows.
  const Value vanished = where(apply(Op::isfinite, rest), rest, 1.0) * zero;
  return where(equal(other_zeros, 0), rest, vanished) / where(is_zero, 1.0, x);
}

}  // namespace

Value partial(Op op, int which, Value g, std::span<const Value> arguments, Value y) {
  const Value a = arguments[0], b = arguments[arguments.size() > 1], c = arguments.back();
  const bool first = which == 0;
  const Value own = arguments[which], other = first ? b : a;
  switch (op) {
    case Op::cast: return g;
    case Op::where: return which == 1 ? where(a, g, 0.0) : where(a, 0.0, g);
    case Op::add: return g;
    case Op::sub: return first ? g : -g;
    case Op::mul: return g * other;
    case Op::div: return first ? g / b : -g * (y / b);
    case Op::fmod: return first ? g : -g * apply(Op::div_trunc, a, b);
    case Op::remainder: return first ? g : -g * apply(Op::div_floor, a, b);
    case Op::pow:
    case Op::pow_number: return power(op, which, g, a, b, y);
    case Op::hypot: return g * (own / y);
    case Op::atan2: {
      const Value radius = a * a + b * b;
      return where(equal(radius, 0), 0.0, (first ? g * b : -g * a) / radius);
    }
    case Op::logaddexp: return g * apply(Op::sigmoid, own - other);
    case Op::xlogy:
      return first ? where(equal(a, 0) & (b <= 0), 0.0, apply(Op::xlogy, g, b)) : g * a / b;
    case Op::maximum: return extremum(g, own, other, Op::lt);
    case Op::minimum: return extremum(g, own, other, Op::gt);
    case Op::clamp_min: return where(first ? a >= b : a < b, g, 0.0);
    case Op::clamp_max: return where(first ? a <= b : a > b, g, 0.0);
    case Op::fma: return which == 2 ? g : g * other;
    case Op::lerp: return g * (first ? 1 - c : which == 1 ? c : b - a);
    case Op::neg: return -g;
    case Op::abs: return g * apply(Op::sign, a);
    case Op::relu: return where(y <= 0, 0.0, g);
    case Op::reciprocal: return -g * (y * y);
    case Op::sqrt: return g / (2 * y);
    case Op::rsqrt: return -0.5 * g * (y * y * y);
    case Op::exp: return g * y;
    case Op::expm1: return g * (y + 1);
    case Op::log: return g / a;
    case Op::log1p: return g / (a + 1);
    case Op::sin: return g * apply(Op::cos, a);
    case Op::cos: return -g * apply(Op::sin, a);
    case Op::tanh: return g * (1 - y * y);
    case Op::erf: return g * (2 * std::numbers::inv_sqrtpi) * apply(Op::exp, -(a * a));
    case Op::sigmoid: return g * (y * (1 - y));
    case Op::silu: return g * gate_slope(a, a);
    case Op::gelu: return g * gelu_slope(a);
    case Op::gelu_tanh: return g * gelu_tanh_slope(a);
    case Op::row_sum: return apply(Op::row_sum, g);
    case Op::div_trunc:
    case Op::div_floor:
    case Op::sign:
    case Op::floor:
    case Op::ceil:
    case Op::trunc:
    case Op::round: return nothing(g);
    default: throw std::logic_error(std::string(traits(op).name) + " has no derivative");
  }
}

std::optional<Statistic> next_statistic(const ProgramOutput& output, Value x,
                                        std::span<const Value> known) {
  const size_t count = known.size();
  const Statistic result = {output.combiner, x, output.order};
  switch (output.combiner) {
    case Combiner::amax:
    case Combiner::amin:
      if (count == 0) return result;
      if (count == 1) return Statistic{Combiner::sum, indicator(equal(x, known[0]), x)};
      break;
    case Combiner::logsumexp:
    case Combiner::norm:
      if (count == 0) return result;
      break;
    case Combiner::prod:
      if (count == 0) return Statistic{Combiner::sum, indicator(equal(x, 0), x)};
      if (count == 1) return Statistic{Combiner::prod, where(equal(x, 0), 1.0, x)};
      if (count == 2) return Statistic{Combiner::sum, x * indicator(equal(x, 0), x)};
      break;
    default: break;
  }
  return std::nullopt;
}

Value partial(const ProgramOutput& output, Value g, Value x, Value parameter,
              std::span<const Value> statistics) {
  switch (output.combiner) {
    case Combiner::mean: return g / parameter;
    case Combiner::amax:
    case Combiner::amin: return g / statistics[1] * indicator(equal(x, statistics[0]), x);
    case Combiner::logsumexp: return g * apply(Op::exp, x - statistics[0]);
    case Combiner::prod:
      return g * product_of_others(x, statistics[0], statistics[1], statistics[2]);
    case Combiner::norm: {
      const Value flat = equal(x, 0) | equal(statistics[0], 0);
      const Value ratio = where(flat, 1.0, x) / where(flat, 1.0, statistics[0]);
      const Value slope = output.order == 2 ? ratio : apply(Op::pow_number, ratio, parameter - 1);
      return where(flat, 0.0, g * slope);
    }
    default: return g;
  }
}

}  // namespace singe
