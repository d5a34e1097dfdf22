// Small matrix products on tensor cores, straight from the registers that memory was loaded into.
//
// A warp is eight quads of four lanes. Quad `g` brings rows `g` and `g + 8` of A and column `g` of
// B, and its lanes share out the depth. A dot product does not care in which order that is walked,
// so a lane takes whichever adjacent elements it can load at once, and nothing goes through shared
// memory.
#pragma once

#include "convert.cuh"

namespace singe {

constexpr u32 kQuadSize = 4;
constexpr u32 kFragmentWidth = 8;

// A lane's part of a row, for two products.
template <class T>
using Fragment = Pack<T, kFragmentWidth>;

SINGE_FN u32 quad_index() { return thread_index() % kWarpSize / kQuadSize; }
SINGE_FN u32 lane_in_quad() { return thread_index() % kQuadSize; }

// The first `count` elements from `from` on, and zeros. With `kAligned`, they are adjacent and
// aligned, and there are none or a whole fragment.
template <bool kAligned, Caching kCaching = Caching::kPlain, class T>
SINGE_FN Fragment<T> load_fragment(const T* from, Index stride, i32 count) {
  if constexpr (kAligned) {
    Lanes<Words<16>, sizeof(Fragment<T>) / 16> parts = {};
#pragma unroll
    for (u32 p = 0; p < sizeof parts / 16; ++p) {
      if (count > 0) parts.lane[p] = load_global<16, kCaching>(from + p * 16 / sizeof(T));
    }
    return bit_cast<Fragment<T>>(parts);
  } else {
    Lanes<T, kFragmentWidth> elements = {};
#pragma unroll
    for (i32 k = 0; k < i32(kFragmentWidth); ++k) {
      if (k < count)
        elements.lane[k] = bit_cast<T>(load_global<sizeof(T), kCaching>(from + k * stride));
    }
    return Fragment<T>::of(elements);
  }
}

template <class T>
SINGE_FN Pack<T, 4> half_of(const Fragment<T>& fragment, int which) {
  return bit_cast<Lanes<Pack<T, 4>, 2>>(fragment)[which];
}

// Adds a 16 x 16 by 16 x 8 product, of which only the first `kColumns` need be right. Lane `t` of
// quad `g` has the sum of row `g + 8 * r` and column `2 * t + c` in `sums[2 * r + c]`.
template <int kColumns, class T>
SINGE_FN void multiply_add(Computed<T> (&sums)[4], Pack<T, 4> upper, Pack<T, 4> lower,
                           Pack<T, 4> column) {
  if constexpr (kNarrow<T> && kHasTensorCores) {
    mma_16x8x16<kSame<T, bf16>>(sums, upper.words, lower.words, column.words);
  } else {
    using Real = Computed<T>;
#pragma unroll 1
    for (u32 n = 0; n < kColumns; ++n) {
      const Pack<T, 4> b = from_lane(column, n * kQuadSize + lane_in_quad());
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        Real dot = 0;
#pragma unroll
        for (int k = 0; k < 4; ++k)
          dot = ::fma(convert<Real>(r ? lower[k] : upper[k]), convert<Real>(b[k]), dot);
        dot += exchange(dot, 1);
        dot += exchange(dot, 2);
        if (n == 2 * lane_in_quad()) sums[2 * r] += dot;
        if (n == 2 * lane_in_quad() + 1) sums[2 * r + 1] += dot;
      }
    }
  }
}

}  // namespace singe
