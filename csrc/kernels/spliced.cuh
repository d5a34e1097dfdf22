// The layout of several tensors laid end to end along one dim, each with its own strides.
#pragma once

#include "strided.cuh"

namespace singe {

template <class T, int kRank, int kDim, int kCapacity>
struct Spliced {
  using Element = T;
  static constexpr bool kHasFill = false;

  struct Piece {
    T* data;
    const T* end;
    Index first, extent;  // along kDim
    Index strides[kRank];
  };

  Piece pieces[kCapacity];
  Index firsts[kCapacity];  // dense, for the search; unused ones are past every coordinate
  Divider<Index> extents[kRank];

  SINGE_FN Place<T> locate(Index index) const {
    Index coordinates[kRank];
#pragma unroll
    for (int d = 0; d < kRank; ++d) coordinates[d] = d + 1 < kRank ? extents[d].take(index) : index;
    const Piece piece = piece_at(coordinates[kDim]);
    coordinates[kDim] -= piece.first;
    Index offset = 0;
#pragma unroll
    for (int d = 0; d < kRank; ++d) offset += coordinates[d] * piece.strides[d];
    const Index row = kDim == 0 ? piece.extent : extents[0].divisor;
    return {piece.data + offset, piece.strides[0] == 1 ? row - coordinates[0] : 1, piece.end};
  }

  SINGE_FN T element(Index index) const { return load(locate(index).address); }

 private:
  SINGE_FN Piece piece_at(Index coordinate) const {
    if constexpr (kCapacity <= 4) {
      // A few selects cost less than a load.
      Piece piece = pieces[0];
#pragma unroll
      for (int p = 1; p < kCapacity; ++p) {
        if (coordinate >= firsts[p]) piece = pieces[p];
      }
      return piece;
    } else {
      const Spliced* table = through_l1(this);
      u32 p = 0;
#pragma unroll
      for (int step = kCapacity / 2; step > 0; step /= 2) {
        if (coordinate >= table->firsts[p + step]) p += step;
      }
      return table->pieces[p];
    }
  }
};

}  // namespace singe
