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

template <class T, int kRank>
struct Strided {
  using Element = T;
  static constexpr bool kHasFill = false;

  T* data;
  const T* end;
  Offsets<Index, kRank> offsets;

  SINGE_FN Place<T> locate(Index index) const {
    return {data + offsets(index), offsets.run(index), end};
  }

  SINGE_FN T element(Index index) const { return load(data + offsets(index)); }
};

}  // namespace singe
