// The layout of an ordinary tensor, and what every layout answers: where is element `index`?
#pragma once

#include "divider.cuh"
#include "pack.cuh"

namespace singe {

template <class T>
struct Place {
  T* address;
  Index run;     // elements from here on that a pack may cover
  const T* end;  // of the storage
};

// An element, as the offset of its row and its place in that.
struct RowPlace {
  Index offset, column;
};

// What holds for most layouts.
template <class T>
struct LayoutOf {
  using Element = T;
  static constexpr bool kIsInMemory = true;
  static constexpr bool kHasHoles = false;           // some elements have no address
  static constexpr bool kFinelyInterleaved = false;  // one line of memory may feed several blocks
};

template <class T, int kRank>
struct Strided : LayoutOf<T> {
  T* data;
  const T* end;
  Offsets<Index, kRank> offsets;

  SINGE_FN Index offset(Index index) const { return offsets(index); }

  SINGE_FN Place<T> locate(Index index) const {
    return {data + offsets(index), offsets.run(index), end};
  }

  SINGE_FN T element(Index index) const { return load(data + offsets(index)); }

  SINGE_FN RowPlace row_of(Index index) const {
    const Index column = offsets.dims[1].period.divisor - offsets.run(index);
    return {offsets(index) - column * offsets.dims[0].jump, column};
  }

  SINGE_FN T element_in(Index row, Index column) const {
    return load(data + Index(row + column * offsets.dims[0].jump));
  }
};

}  // namespace singe
