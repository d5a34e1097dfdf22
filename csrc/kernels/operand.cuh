// Inputs and outputs: a layout, and the way that the planner chose to move its packs.
//
// Reading has two steps. `fetch` only issues loads, so that a kernel can start all of its packs
// before `resolve` waits for the first. `kSlot` makes operands of the same kind distinct bases.
#pragma once

#include "indexed.cuh"
#include "window.cuh"

namespace singe {

enum Access {
  kAligned,    // one instruction a pack
  kResident,   // the same, for an input that L2 should hold on to
  kWindow,     // adjacent elements at any address
  kBroadcast,  // one element serves the pack; or, of an output, the row
  kTwoRows,    // one instruction an element, from at most two rows that are located once
  kScattered,  // one instruction an element, each located by itself
};

// How rows divide into packs.
enum Walk {
  kEven,     // there are no boundary packs
  kRagged,   // packs start at multiples of the width, and some cross a boundary
  kShifted,  // each output row starts its packs where its address is aligned
  kStriped,  // a few packs of every row come before the next few of any
};

template <int kSlot, class Layout, Access kAccess, int kWidth>
struct Input {
  using T = typename Layout::Element;

  static constexpr bool kIsPack = kAccess == kAligned || kAccess == kResident;
  static constexpr bool kWhole = kIsPack && Layout::kIsInMemory;

  struct Fetched {
    Choose<kIsPack, Choose<kWhole, Pack<T, kWidth>, IotaPack>,
           Choose<kAccess == kWindow, Window<T, kWidth>,
                  Choose<kAccess == kBroadcast, Splat<T>, Lanes<T, kWidth>>>>
        held;
  };

  Layout layout;

  // Starts reading `count` elements at `index`, which may be none. If `kHasBoundaries`, they may
  // not all lie in one run of the layout; it then reads nothing and returns false.
  template <bool kHasBoundaries, class At>
  SINGE_FN bool fetch(At index, u32 count, Fetched& fetched) const {
    auto& held = fetched.held;
    if constexpr (kAccess == kScattered) {
#pragma unroll
      for (u32 k = 0; k < kWidth; ++k) {
        if (k < count) held.lane[k] = layout.element(index + k);
      }
    } else if constexpr (kAccess == kTwoRows) {
      const RowPlace first = layout.row_of(index), last = layout.row_of(index + kWidth - 1);
#pragma unroll
      for (u32 k = 0; k < kWidth; ++k) {
        const u32 from_last = kWidth - 1 - k;
        const bool in_last = last.column >= from_last;
        held.lane[k] = layout.element_in(in_last ? last.offset : first.offset,
                                         in_last ? last.column - from_last : first.column + k);
      }
    } else {
      const Place<T> place = layout.locate(index);
      if (count == 0) return true;
      if (kHasBoundaries && place.run < count) return false;
      if constexpr (Layout::kHasHoles) {
        if (!place.address) {
          held = {Pack<T, kWidth>::of(Splat<T>{layout.fill()}).words};
          return true;
        }
      }
      constexpr Caching kCaching = kAccess == kResident         ? Caching::kKeep
                                   : Layout::kFinelyInterleaved ? Caching::kWholeLine
                                                                : Caching::kPlain;
      if constexpr (kWhole) held.words = load_global<sizeof held, kCaching>(place.address);
      if constexpr (kIsPack && !kWhole) held.first = layout.offset(index);
      if constexpr (kAccess == kWindow)
        return held.fetch(place.address, count, place.end) || !kHasBoundaries;
      if constexpr (kAccess == kBroadcast)
        held.value = Layout::kIsInMemory ? load(place.address) : layout.element(index);
    }
    return true;
  }

  template <bool kHasBoundaries = false>
  SINGE_FN auto resolve(const Fetched& fetched) const {
    if constexpr (kAccess == kWindow && kHasBoundaries) {
      return fetched.held.shifted();
    } else if constexpr (kAccess == kWindow) {
      return fetched.held.resolve();
    } else {
      return fetched.held;
    }
  }

  SINGE_FN T element(Index index) const { return layout.element(index); }
};

// An input's bit in a set of inputs.
template <class In>
constexpr u32 kSlotBit = 0;
template <int kSlot, class Layout, Access kAccess, int kWidth>
constexpr u32 kSlotBit<Input<kSlot, Layout, kAccess, kWidth>> = kSlot < 31 ? 1u << kSlot % 31 : 0;

// A number that travels in the kernel's parameters.
template <int kSlot, class T>
struct Immediate {
  struct Fetched {};

  u128 bits;

  template <bool kHasBoundaries, class At>
  SINGE_FN bool fetch(At, u32, Fetched&) const {
    return true;
  }
  template <bool kHasBoundaries = false>
  SINGE_FN Splat<T> resolve(const Fetched&) const {
    return {element(0)};
  }
  SINGE_FN T element(Index) const { return bit_cast<Pack<T, 16 / sizeof(T)>>(bits)[0]; }
};

template <int kSlot, class Layout, Access kAccess>
struct Output {
  using T = typename Layout::Element;
  static_assert(kAccess == kAligned || kAccess == kScattered || kAccess == kBroadcast);

  template <int kLanes>
  struct Result : Lanes<T, kLanes> {};

  Layout layout;

  // Writes the first `count` lanes at `index`. Only scattered outputs take part of a pack.
  template <int kLanes, class At>
  SINGE_FN void write(At index, const Result<kLanes>& result, u32 count = kLanes) const {
    if constexpr (kAccess == kAligned) {
      put(index, Pack<T, kLanes>::of(result).words);
    } else if constexpr (kAccess == kBroadcast) {
      if (index.packed == 0) put(index, bit_cast<Words<sizeof(T)>>(result[0]));
    } else {
#pragma unroll
      for (u32 k = 0; k < kLanes; ++k) {
        if (k < count) put(index + k, bit_cast<Words<sizeof(T)>>(result[k]));
      }
    }
  }

 private:
  template <class At, int kBytes>
  SINGE_FN void put(At index, Words<kBytes> words) const {
    T* address = layout.locate(index).address;
    if (!Layout::kHasHoles || address) store_global(address, words);
  }
};

// What a program makes of `kLanes` elements of each input, for each of the outputs `Out`.
template <class Program, int kLanes, class... Out>
struct Results : Out::template Result<kLanes>... {
  template <class... Values>
  SINGE_FN explicit Results(const Values&... inputs) {
#pragma unroll
    for (int k = 0; k < kLanes; ++k) Program::run(inputs[k]..., of<Out>().lane[k]...);
  }

  template <class One>
  SINGE_FN typename One::template Result<kLanes>& of() {
    return *this;
  }
};

template <class First, class... Rest>
SINGE_FN const First& first_of(const First& first, const Rest&...) {
  return first;
}

}  // namespace singe
