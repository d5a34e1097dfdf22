// Division by a value that a whole row shares, as in `x / x.sum()`, with the bits of `/`.
//
// `/` refines a reciprocal, corrects one quotient, and branches for extreme operands. Here the
// reciprocal and the branch serve all of a thread's lanes.
#pragma once

#include "math.cuh"

namespace singe {

SINGE_OUTLINED f32 long_division(f32 a, f32 b) { return a / b; }

template <int kRows, int kLanes, class Divisors>
SINGE_FN void divide_by_row(f32 (&quotients)[kLanes], const f32 (&dividends)[kLanes],
                            const Divisors& divisors) {
  // Between these, and while the squares add up, no quotient or remainder leaves the normal range.
  constexpr f32 kLeast = 0x1p-60f, kMost = 0x1p60f;
  // Orders magnitudes, with zero last.
  const auto rank_of = [](f32 value) { return bit_cast<u32>(value) * 2 - 1; };
  u32 least = ~0u;
  f32 squares = 0;
#pragma unroll
  for (const f32 dividend : dividends) {
    least = smaller(least, rank_of(dividend));
    squares = ::fma(dividend, dividend, squares);
  }
  bool is_moderate = least >= rank_of(kLeast) && op::isfinite(squares);
  // A negative divisor would give a zero the wrong sign.
#pragma unroll
  for (int r = 0; r < kRows; ++r) is_moderate &= divisors[r] >= kLeast && divisors[r] <= kMost;

  if (!is_moderate) {
#pragma unroll
    for (int k = 0; k < kLanes; ++k)
      quotients[k] = long_division(dividends[k], divisors[k % kRows]);
    return;
  }
#pragma unroll
  for (int k = 0; k < kLanes; ++k) {
    const f32 a = dividends[k], b = divisors[k % kRows], rough = rough_reciprocal(b);
    const f32 reciprocal = ::fma(rough, ::fma(rough, -b, 1.f), rough), first = a * reciprocal;
    quotients[k] = ::fma(-reciprocal, ::fma(first, b, -a), first);
  }
}

}  // namespace singe
