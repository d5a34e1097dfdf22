// The layout of a tensor under a reduction, or as rows. One side of a cell stands still while a
// thread loops, so with offsets of its own, its divisions leave the loop.
#pragma once

#include "strided.cuh"

namespace singe {

// The side that packs run along.
enum Along { kReduced, kKept };

struct Cell {
  Index packed, other;
  SINGE_FN Cell operator+(u32 lanes) const { return {packed + lanes, other}; }
};

template <class T, int kPackedRank, int kOtherRank>
struct Matrix : LayoutOf<T> {
  T* data;
  const T* end;
  Offsets<Index, kPackedRank> packed;
  Offsets<Index, kOtherRank> other;

  SINGE_FN Index offset(Cell cell) const { return packed(cell.packed) + other(cell.other); }
  SINGE_FN Place<T> locate(Cell cell) const {
    return {data + computed_here(offset(cell)), packed.run(cell.packed), end};
  }
  SINGE_FN T element(Cell cell) const { return load(data + offset(cell)); }
};

}  // namespace singe
