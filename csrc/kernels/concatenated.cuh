// The layout of several tensors laid end to end along one dim, each with its own strides.
#pragma once

#include "strided.cuh"

namespace singe {

// Dividing a coordinate by the largest extent leaves `searched` pieces that can hold it, a power of
// two up to `kSearched`.
// With `kDiverges`, pieces are so short that a warp meets many.
template <class T, int kRank, int kDim, int kCapacity, int kSearched, bool kDiverges>
struct Concatenated : LayoutOf<T> {
  static constexpr bool kFinelyInterleaved = kCapacity > 4;

  // An element needs only this much, so it is kept apart from the bounds.
  struct Piece {
    T* data;  // where coordinate 0 of the whole would lie
    Index strides[kRank];
  };

  Piece pieces[kCapacity];
  const T* ends[kCapacity];
  Index stops[kCapacity];  // along kDim; unused ones are past every coordinate
  Divider<Index> extents[kRank];
  Divider<Index> largest_extent;
  u32 searched;

  SINGE_FN T element(Index index) const { return load(locate(index).address); }

  // Between two pieces, selects cost less than a load from the table.
  SINGE_FN Place<T> locate(Index index) const {
    Index at[kRank];
    find_coordinates(index, at);
    if constexpr (kCapacity == 2) {
      Place<T> place = place_in(0, at);
      if (at[kDim] >= stops[0]) place = place_in(1, at);
      return place;
    } else {
      const Concatenated* table = kDiverges ? through_l1(this) : this;
      return table->place_in(table_search(table, at[kDim]), at);
    }
  }

  // Of the piece that holds element `index`.
  SINGE_FN Index stride_at(Index index, u32 dim) const {
    Index at[kRank];
    find_coordinates(index, at);
    const Concatenated* table = kDiverges ? through_l1(this) : this;
    return table->pieces[table_search(table, at[kDim])].strides[dim];
  }

 private:
  SINGE_FN void find_coordinates(Index index, Index (&at)[kRank]) const {
#pragma unroll
    for (int d = 0; d < kRank; ++d) at[d] = d + 1 < kRank ? extents[d].take(index) : index;
  }

  SINGE_FN u32 table_search(const Concatenated* table, Index coordinate) const {
    u32 p = 0;
    if constexpr (kCapacity <= 4) {
#pragma unroll
      for (int other = 0; other + 1 < kCapacity; ++other) p += coordinate >= stops[other];
    } else {
      p = smaller<Index>(largest_extent.quotient(coordinate),
                         kCapacity - (kSearched > 1 ? searched : 1));
#pragma unroll
      for (u32 step = kSearched / 2; step > 0; step /= 2) {
        if (step < searched && coordinate >= table->stops[p + step - 1]) p += step;
      }
    }
    return p;
  }

  SINGE_FN Place<T> place_in(u32 p, const Index (&at)[kRank]) const {
    const Piece& piece = pieces[p];
    Index offset = 0;
#pragma unroll
    for (int d = 0; d < kRank; ++d) offset += at[d] * piece.strides[d];
    const Index row_end = kDim == 0 ? stops[p] : extents[0].divisor;
    return {piece.data + offset, piece.strides[0] == 1 ? row_end - at[0] : 1, ends[p]};
  }
};

}  // namespace singe
