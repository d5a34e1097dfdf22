// The transpose of `Padded`: each element is the sum of all the places that it was copied to.
// One thread gathers that sum in a fixed order, so a pad's gradient needs no atomics.
#pragma once

#include "convert.cuh"
#include "padded.cuh"

namespace singe {

template <class T, int kRank, Border kBorder>
struct PadGradient : LayoutOf<T> {
  T* data;
  const T* end;
  u128 unused_fill;
  PaddedDim dims[kRank];  // the source is the padded tensor

  // Packs may cover only elements that were copied to exactly one place.
  SINGE_FN Place<T> locate(Index index) const {
    Index offset = 0, run = 0;
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      const PaddedDim& dim = dims[d];
      const Signed at = d + 1 < kRank ? dim.extent.take(index) : index;
      const Range plain = copied_once(dim);
      if (d == 0) run = plain.last - at + 1;
      if (at < plain.first || at > plain.last) run = 0;
      offset += Index(at + dim.before) * dim.stride;
    }
    return {data + offset, run, end};
  }

  SINGE_FN T element(Index index) const {
    Signed at[kRank];
#pragma unroll
    for (int d = 0; d < kRank; ++d) at[d] = d + 1 < kRank ? dims[d].extent.take(index) : index;
    return convert<T>(gather<kRank - 1>(at, 0));
  }

 private:
  struct Range {
    Signed first, last;
  };

  static SINGE_FN Range copied_once(const PaddedDim& dim) {
    const Signed extent = dim.extent.divisor, before = dim.before;
    const Signed after = dim.source_extent - extent - before;
    // How many elements at one end a border repeats, or else crops.
    const auto touched = [](Signed own, Signed opposite) {
      if (kBorder == Border::kCircular) return opposite;
      if (own <= 0) return -own;
      return kBorder == Border::kReflect ? own + 1 : Signed(1);
    };
    return {touched(before, after), extent - 1 - touched(after, before)};
  }

  template <int kDim>
  SINGE_FN Computed<T> gather(const Signed (&at)[kRank], Index offset) const {
    if constexpr (kDim < 0) {
      return convert<Computed<T>>(load(data + offset));
    } else {
      const PaddedDim& dim = dims[kDim];
      const Signed extent = dim.extent.divisor, x = at[kDim];
      const Signed lowest = -dim.before, highest = lowest + dim.source_extent - 1;
      Computed<T> sum = {};
      // The copies of `x`, in ascending order and in its own coordinates.
      Signed copy = first_copy(x, extent, lowest);
#pragma unroll 1
      for (; copy <= highest; copy = next_copy(copy, x, extent, highest)) {
        if (copy >= lowest) sum = sum + gather<kDim - 1>(at, offset + (copy - lowest) * dim.stride);
      }
      return sum;
    }
  }

  static SINGE_FN Signed first_copy(Signed x, Signed extent, Signed lowest) {
    if (kBorder == Border::kReplicate) return x == (lowest < x ? 0 : extent - 1) ? lowest : x;
    const Signed mirrored = kBorder == Border::kReflect ? -x : x - extent;
    return mirrored >= lowest ? mirrored : x;
  }

  static SINGE_FN Signed next_copy(Signed copy, Signed x, Signed extent, Signed highest) {
    if (kBorder == Border::kReplicate) return copy < x || x == extent - 1 ? copy + 1 : highest + 1;
    const Signed mirrored = kBorder == Border::kReflect ? 2 * (extent - 1) - x : x + extent;
    return copy < x ? x : copy < mirrored ? mirrored : highest + 1;
  }
};

}  // namespace singe
