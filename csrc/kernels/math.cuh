// The operations that are too long for a row of program/operation_table.h, or that other device
// code calls. Halves reach these as float32.
#pragma once

#include "convert.cuh"

namespace singe::op {

template <class T>
constexpr bool kInteger = !kFloating<T> && !kComplex<T>;

// Integers compute unsigned, where overflow wraps instead of being undefined.
template <class T>
using Wrapping = Choose<kInteger<T>, Choose<sizeof(T) == 8, u64, u32>, T>;

#define SINGE_BINARY(name, ...)       \
  template <class T>                  \
  SINGE_FN auto name(T a, T b) -> T { \
    return __VA_ARGS__;               \
  }
// Floats take the first expression, integers the second.
#define SINGE_BY_KIND(for_floats, for_integers) \
  if constexpr (kFloating<T>) {                 \
    return for_floats;                          \
  } else {                                      \
    return for_integers;                        \
  }

template <class T>
SINGE_FN bool isnan(T x) {
  return x != x;
}

template <class T>
SINGE_FN bool isfinite(T x) {
  SINGE_BY_KIND(x - x == 0, true)
}

template <class T>
SINGE_FN bool isinf(T x) {
  return !isfinite(x) && !isnan(x);
}

template <class T>
SINGE_FN T where(bool condition, T a, T b) {
  return condition ? a : b;
}

SINGE_BINARY(add, T(Wrapping<T>(a) + Wrapping<T>(b)))
SINGE_BINARY(sub, T(Wrapping<T>(a) - Wrapping<T>(b)))
SINGE_BINARY(mul, T(Wrapping<T>(a) * Wrapping<T>(b)))
SINGE_BINARY(minimum, a < b || isnan(a) ? a : b)
SINGE_BINARY(maximum, a > b || isnan(a) ? a : b)
SINGE_FN f32 maximum(f32 a, f32 b) { return max_or_nan(a, b); }
SINGE_FN f32 minimum(f32 a, f32 b) { return -max_or_nan(-a, -b); }

// clang-format off
template <class T> SINGE_FN T neg(T x) { return T(-Wrapping<T>(x)); }
template <class T> SINGE_FN T abs(T x) { SINGE_BY_KIND(::fabs(x), x < T(0) ? neg(x) : x) }
template <class T> SINGE_FN T floor(T x) { SINGE_BY_KIND(::floor(x), x) }
template <class T> SINGE_FN T ceil(T x) { SINGE_BY_KIND(::ceil(x), x) }
template <class T> SINGE_FN T trunc(T x) { SINGE_BY_KIND(::trunc(x), x) }
template <class T> SINGE_FN T round(T x) { SINGE_BY_KIND(::rint(x), x) }
template <class T> SINGE_FN T fma(T a, T b, T c) { SINGE_BY_KIND(::fma(a, b, c), add(mul(a, b), c)) }

template <class T> SINGE_OUTLINED T sin(T x) { return ::sin(x); }
template <class T> SINGE_OUTLINED T cos(T x) { return ::cos(x); }
template <class T> SINGE_OUTLINED T erfinv(T x) { return ::erfinv(x); }
template <class T> SINGE_OUTLINED T lgamma(T x) { return ::lgamma(x); }
template <class T> SINGE_OUTLINED T atan2(T a, T b) { return ::atan2(a, b); }
template <class T> SINGE_OUTLINED T long_fmod(T a, T b) { return ::fmod(a, b); }
// clang-format on

SINGE_FN f64 float_fmod(f64 a, f64 b) { return long_fmod(a, b); }

// A short quotient, biased upwards, is right or one too large. Either way the rest is exact.
SINGE_FN f32 float_fmod(f32 a, f32 b) {
  const f32 divisor = ::fabs(b);
  const f32 quotient = ::fabs(a) * (rough_reciprocal(divisor) * (1 + 0x1p-21f));
  if (!(quotient < 0x1p20f && divisor < 0x1p126f)) return long_fmod(a, b);
  const f32 rest = ::fma(-::trunc(quotient), divisor, ::fabs(a));
  return ::copysign(rest < 0 ? rest + divisor : rest, a);
}

// CUDA's float64 function rounds the largest finite value up to infinity, however small the other.
template <class T>
SINGE_FN T hypot(T a, T b) {
  const T longer = ::fmax(::fabs(a), ::fabs(b)), shorter = ::fmin(::fabs(a), ::fabs(b));
  return kSame<T, f64> && shorter < longer * T(0x1p-27) ? longer : ::hypot(a, b);
}

template <class T>
SINGE_FN T logaddexp(T a, T b) {
  return a == b && isinf(a) ? a : ::fmax(a, b) + ::log1p(::exp(-::fabs(a - b)));
}

// Starting from the nearer end keeps both ends exact.
template <class T>
SINGE_FN T lerp(T a, T b, T weight) {
  const bool near_a = ::fabs(weight) < T(0.5);
  return ::fma(near_a ? weight : weight - 1, b - a, near_a ? a : b);
}

// An integer divided by zero gives 0, and the most negative one divided by -1 wraps to itself.
template <class T>
SINGE_FN T div_trunc(T a, T b) {
  SINGE_BY_KIND(::trunc(a / b), b == 0 ? T(0) : kSigned<T> && b == T(-1) ? neg(a) : T(a / b))
}

template <class T>
SINGE_FN T fmod(T a, T b) {
  SINGE_BY_KIND(float_fmod(a, b), b == 0 ? T(0) : sub(a, mul(div_trunc(a, b), b)))
}

// Whether rounding a quotient down, and not towards zero, changes it.
template <class T>
SINGE_FN bool rounds_away(T rest, T divisor) {
  return rest != 0 && (rest < T(0)) != (divisor < T(0));
}

template <class T>
SINGE_FN T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rounds_away(rest, b) ? add(rest, b) : rest;
}

template <class T>
SINGE_FN T div_floor(T a, T b) {
  const T rest = fmod(a, b);
  if constexpr (kFloating<T>) {
    // Without its remainder the quotient is a whole number, up to one rounding.
    const T near = (a - rest) / b - T(rounds_away(rest, b));
    const T whole = ::floor(near);
    if (b == 0) return a / b;
    return near == 0 ? ::copysign(T(0), a / b) : whole + T(near - whole > T(0.5));
  } else {
    return sub(div_trunc(a, b), T(rounds_away(rest, b)));
  }
}

template <class T>
SINGE_OUTLINED T pow(T base, T exponent) {
  if constexpr (kFloating<T>) {
    return ::pow(base, exponent);
  } else {
    if (exponent < T(0)) return base == 1 || base == T(-1) ? (exponent & 1 ? base : T(1)) : T(0);
    T power = 1;
    for (Wrapping<T> bits = exponent; bits != 0; bits >>= 1, base = mul(base, base)) {
      if (bits & 1) power = mul(power, base);
    }
    return power;
  }
}

// The exponent is the same for all threads, so these branches cost next to nothing.
template <class T>
SINGE_FN T pow_number(T base, T exponent) {
  if (exponent == 1) return base;  // as in the derivative of a square
  if (exponent == 2) return mul(base, base);
  if (exponent == 3) return mul(mul(base, base), base);
  if constexpr (kFloating<T>) {
    if (exponent == T(0.5)) return ::sqrt(base);
    if (exponent == T(-0.5)) return ::rsqrt(base);
    if (exponent == -1) return 1 / base;
  }
  return pow(base, exponent);
}

// The sum of (q + k)^-s over k from 0, for a positive q: ten terms, then Euler and Maclaurin's
// tail.
template <class T>
SINGE_OUTLINED T zeta_series(T s, T q) {
  // Bernoulli's numbers B(2k), each over (2k)!.
  constexpr f64 kFactors[] = {1 / 12.0,          -1 / 720.0,
                              1 / 30240.0,       -1 / 1209600.0,
                              1 / 47900160.0,    -691 / 1307674368000.0,
                              1 / 74724249600.0, -3617 / 10670622842880000.0};
  const T start = q + 10, power = pow(start, 1 - s);
  T sum = 0;
  if (power != 0) {
    T term = power / start * (s / start);
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      sum += T(kFactors[k]) * term;
      term *= (s + T(2 * k + 1)) / start * ((s + T(2 * k + 2)) / start);
    }
    sum += power / (2 * start) + power / (s - 1);
  }
  for (int k = 9; k >= 0; --k) sum += pow(q + T(k), -s);
  return sum;
}

// Hurwitz's function, with torch's values at its poles and outside its domain.
template <class T>
SINGE_FN T zeta(T s, T q) {
  const T infinity = bit_cast<f32>(0x7f800000u), nan = bit_cast<f32>(0x7fc00000u);
  if (s <= 1) return s == 1 ? infinity : nan;
  if (!(q <= 0)) return zeta_series(s, q);
  if (q == ::floor(q)) return infinity;
  if (s != ::floor(s)) return nan;
  // The terms below zero are a difference of two series, however many they are.
  const T below = zeta_series(s, ::ceil(q) - q) - zeta_series(s, 1 - q);
  return zeta_series(s, q - ::floor(q)) + pow(T(-1), s) * below;
}

// Reflects a negative argument, steps it up to 10, and takes the asymptotic series there.
template <class T>
SINGE_OUTLINED T digamma(T x) {
  constexpr T kPi = 3.14159265358979323846;
  // Bernoulli's numbers B(2k), each over 2k, from the last.
  constexpr f64 kFactors[] = {1 / 12.0,  -691 / 32760.0, 1 / 132.0, -1 / 240.0,
                              1 / 252.0, -1 / 120.0,     1 / 12.0};
  T steps = 0;
  if (x < 0) {
    const T angle = kPi * (x - ::rint(x));
    if (angle == 0) return bit_cast<f32>(0x7fc00000u);
    steps = kPi * cos(angle) / sin(angle);
    x = 1 - x;
  }
  for (; x < 10; x += 1) steps += 1 / x;
  const T inverse_square = 1 / (x * x);
  T series = 0;
#pragma unroll
  for (int k = 0; k < 7; ++k) series = (series + T(kFactors[k])) * inverse_square;
  return ::log(x) - T(0.5) / x - series - steps;
}

#undef SINGE_BINARY
#undef SINGE_BY_KIND

}  // namespace singe::op
