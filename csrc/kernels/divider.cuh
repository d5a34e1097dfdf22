// Turning a flat index into coordinates and offsets without a division instruction.
#pragma once

#include "intrinsics.cuh"

namespace singe {

// Divides numbers below half the range of `Int` by a divisor that the planner inverted.
template <class Int>
struct Divider {
  Int divisor, multiplier, shift;

  // Doubling the numerator gives the multiplier the one more bit that makes this exact.
  SINGE_FN Int quotient(Int n) const { return multiply_high(Int(2 * n), multiplier) >> u32(shift); }

  // Returns the fastest coordinate of `n`, and leaves the slower ones in it.
  SINGE_FN Int take(Int& n) const {
    const Int rest = quotient(n);
    const Int coordinate = n - rest * divisor;
    n = rest;
    return coordinate;
  }
};

// The offset of a flat index under some strides, fastest dim first.
//
// Each time the index completes a dim, the offset jumps by that dim's stride less the distance
// just walked. So the divisions are independent of each other, and no remainder is needed.
// Negative jumps wrap around.
template <class Int, int kRank>
struct Offsets {
  struct {
    Divider<Int> period;  // the elements of all faster dims
    Int jump;
  } dims[kRank];

  SINGE_FN Int operator()(Int index) const {
    Int offset = index * dims[0].jump;
#pragma unroll
    for (int d = 1; d < kRank; ++d) offset += dims[d].period.quotient(index) * dims[d].jump;
    return offset;
  }

  // The elements from `index` to the end of its row.
  SINGE_FN Int run(Int index) const {
    if constexpr (kRank == 1) {
      return ~Int(0);
    } else {
      return (dims[1].period.quotient(index) + 1) * dims[1].period.divisor - index;
    }
  }
};

}  // namespace singe
