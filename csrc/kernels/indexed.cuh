// Layouts that go by the coordinates of an element and not only by its address.
#pragma once

#include "strided.cuh"

namespace singe {

// An input whose elements are their own offsets: with one stride of 1, their position along a dim.
template <class Layout>
struct Counted : Layout {
  template <class At>
  SINGE_FN i64 element(At index) const {
    return Layout::offset(index);
  }
};

// An output that takes one of its coordinates from a tensor. Where that is out of range, the
// element has no address and is dropped.
template <class Layout, class Positions>
struct Indexed : Layout {
  static constexpr bool kHasHoles = true;

  Positions positions;
  Index limit, stride;

  SINGE_FN auto locate(Index index) const {
    auto place = Layout::locate(index);
    const u64 position = i64(positions.element(index));
    place.address = position < limit ? place.address + Index(position) * stride : nullptr;
    return place;
  }
};

}  // namespace singe
