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
struct Padded : LayoutOf<T> {
  static constexpr bool kHasHoles = kBorder == Border::kConstant;

  T* data;
  const T* end;
  u128 fill_bits;
  PaddedDim dims[kRank];

  SINGE_FN T fill() const { return bit_cast<Pack<T, 16 / sizeof(T)>>(fill_bits)[0]; }

  SINGE_FN RowPlace row_of(Index index) const {
    const Index column = kRank > 1 ? dims[0].extent.take(index) : index;
    Index offset = 0;
    bool in_source = true;
#pragma unroll
    for (int d = 1; d < kRank; ++d) {
      const PaddedDim& dim = dims[d];
      const Signed at = Signed(d + 1 < kRank ? dim.extent.take(index) : index) - dim.before;
      in_source &= is_inside(at, dim);
      offset += Index(source_of(at, dim.source_extent)) * dim.stride;
    }
    return {kHasHoles && !in_source ? kNoRow : offset, column};
  }

  SINGE_FN Place<T> locate(Index index) const {
    const auto [row, column] = row_of(index);
    const Signed at = Signed(column) - dims[0].before;
    // Past the source, `-at` wraps around to more than any row.
    constexpr bool kBorderRuns = kHasHoles || kBorder == Border::kCircular;
    const Index run = is_inside(at, dims[0]) ? dims[0].source_extent - at : kBorderRuns ? -at : 1;
    return {is_fill(row, at) ? nullptr : address_in(row, at),
            smaller(run, dims[0].extent.divisor - column), end};
  }

  SINGE_FN T element_in(Index row, Index column) const {
    const Signed at = Signed(column) - dims[0].before;
    return is_fill(row, at) ? fill() : load(address_in(row, at));
  }

  SINGE_FN T element(Index index) const {
    const auto [row, column] = row_of(index);
    return element_in(row, column);
  }

 private:
  static constexpr Index kNoRow = ~Index(0);

  static SINGE_FN bool is_inside(Signed at, const PaddedDim& dim) {
    return Index(at) < Index(dim.source_extent);
  }

  SINGE_FN bool is_fill(Index row, Signed at) const {
    return kHasHoles && (row == kNoRow || !is_inside(at, dims[0]));
  }

  SINGE_FN T* address_in(Index row, Signed at) const {
    return data + Index(row + Index(source_of(at, dims[0].source_extent)) * dims[0].stride);
  }

  static SINGE_FN Signed source_of(Signed at, Signed extent) {
    if constexpr (kBorder == Border::kReflect) {
      return smaller(larger(at, -at), 2 * (extent - 1) - at);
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
