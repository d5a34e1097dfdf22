// The layout of a tensor seen with borders around it.
#pragma once

#include "strided.cuh"

namespace singe {

enum class Border { kConstant, kReflect, kReplicate, kCircular };

using Signed = Choose<sizeof(Index) == 4, i32, i64>;

struct PaddedDim {
  Divider<Index> extent;  // of what the kernel writes
  Signed before;
  Signed source_extent;
  Index stride;
};

template <class T, int kRank, Border kBorder>
struct Padded {
  using Element = T;
  static constexpr bool kHasFill = kBorder == Border::kConstant;

  T* data;
  const T* end;
  u128 fill_bits;
  PaddedDim dims[kRank];

  SINGE_FN T fill() const { return bit_cast<Pack<T, 16 / sizeof(T)>>(fill_bits)[0]; }

  // A constant border has no address.
  SINGE_FN Place<T> locate(Index index) const {
    Index offset = 0, run = 0;
    bool in_source = true;
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      const PaddedDim& dim = dims[d];
      const Index coordinate = d + 1 < kRank ? dim.extent.take(index) : index;
      const Signed at = Signed(coordinate) - dim.before;
      const bool inside = Index(at) < Index(dim.source_extent);
      if (d == 0) {
        const Index to_border = inside ? dim.source_extent - at : !kHasFill ? 1 : -at;
        run = smaller(to_border, dim.extent.divisor - coordinate);
      }
      in_source &= inside;
      offset += Index(source_of(at, dim.source_extent)) * dim.stride;
    }
    return {kHasFill && !in_source ? nullptr : data + offset, run, end};
  }

  SINGE_FN T element(Index index) const {
    const T* address = locate(index).address;
    return kHasFill && !address ? fill() : load(address);
  }

 private:
  static SINGE_FN Signed source_of(Signed at, Signed extent) {
    if constexpr (kBorder == Border::kReflect) {
      return at < 0 ? -at : at < extent ? at : 2 * (extent - 1) - at;
    } else if constexpr (kBorder == Border::kReplicate) {
      return larger(smaller(at, extent - 1), Signed(0));
    } else if constexpr (kBorder == Border::kCircular) {
      return at < 0 ? at + extent : at < extent ? at : at - extent;
    } else {
      return at;
    }
  }
};

}  // namespace singe
