// Layouts that go by the coordinates of an element and not only by its address.
#pragma once

#include "strided.cuh"

namespace singe {

// An input whose elements are their own offsets: with one stride of 1, their position along a dim.
template <class Layout>
struct Iota : Layout {
  static constexpr bool kIsInMemory = false;

  template <class At>
  SINGE_FN i64 element(At index) const {
    return Layout::offset(index);
  }
};

// A pack that runs along that dim. It takes one register until its lanes are used.
struct IotaPack {
  Index first;

  SINGE_FN i64 operator[](int lane) const { return first + lane; }
};

// An output that takes one of its coordinates from a tensor. Where that is negative, the
// element has no address and is dropped.
template <class Layout, class Positions>
struct Indexed : Layout {
  static constexpr bool kHasHoles = true;

  Positions positions;
  Index limit, stride;

  SINGE_FN auto locate(Index index) const {
    auto place = Layout::locate(index);
    const i64 position = positions.element(index);
    if (position >= i64(limit)) fail_assertion("singe::kv_append: position < the cache's length");
    place.address = u64(position) < limit ? place.address + Index(position) * stride : nullptr;
    return place;
  }
};

}  // namespace singe
