// Packs: the few adjacent elements that a thread moves with one instruction.
#pragma once

#include "intrinsics.cuh"

namespace singe {

template <class To, class From>
SINGE_FN To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  if constexpr (kSame<To, bool>) {
    return bit_cast<u8>(from) != 0;
  } else {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }
}

template <class T>
SINGE_FN T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SINGE_FN T larger(T a, T b) {
  return a < b ? b : a;
}

// Elements in a register each, as arithmetic wants them.
template <class T, int kWidth>
struct Lanes {
  T lane[kWidth];
  SINGE_FN T operator[](int k) const { return lane[k]; }
};

// The same element in every lane.
template <class T>
struct Splat {
  T value;
  SINGE_FN T operator[](int) const { return value; }
};

// Elements as memory holds them, several to a register.
template <class T, int kWidth>
struct Pack {
  static constexpr int kBytes = sizeof(T) * kWidth;
  using Element = Words<sizeof(T)>;
  using Word = typename Words<kBytes>::Word;

  Words<kBytes> words;

  SINGE_FN T operator[](int k) const {
    Element element;
#pragma unroll
    for (int w = 0; w < Element::kCount; ++w) {
      element.word[w] = words.word[k * sizeof(T) / 4 + w] >> (k * sizeof(T) % 4 * 8);
    }
    return bit_cast<T>(element);
  }

  template <class Values>
  static SINGE_FN Pack of(const Values& values) {
    Pack pack = {};
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      const Element element = bit_cast<Element>(values[k]);
#pragma unroll
      for (int w = 0; w < Element::kCount; ++w) {
        pack.words.word[k * sizeof(T) / 4 + w] |= Word(element.word[w]) << (k * sizeof(T) % 4 * 8);
      }
    }
    return pack;
  }
};

template <class T>
SINGE_FN T load(const T* from) {
  return bit_cast<T>(load_global<sizeof(T)>(from));
}

template <class T>
SINGE_FN void store(T* to, const T& value) {
  store_global(to, bit_cast<Words<sizeof(T)>>(value));
}

template <class T>
SINGE_FN T read_shared(u32 offset) {
  return bit_cast<T>(load_shared<sizeof(T)>(offset));
}

template <class T>
SINGE_FN void write_shared(u32 offset, const T& value) {
  store_shared(offset, bit_cast<Words<sizeof(T)>>(value));
}

// The value of the thread whose lane number differs from this one's by `lane_mask`.
template <class T>
SINGE_FN T exchange(const T& value, u32 lane_mask) {
  auto words = bit_cast<Words<sizeof(T)>>(value);
#pragma unroll
  for (auto& word : words.word) word = shuffle_xor(word, lane_mask);
  return bit_cast<T>(words);
}

// The value of the thread of this warp with the number `lane`.
template <class T>
SINGE_FN T from_lane(const T& value, u32 lane) {
  auto words = bit_cast<Words<sizeof(T)>>(value);
#pragma unroll
  for (auto& word : words.word) word = shuffle(word, lane);
  return bit_cast<T>(words);
}

// How many elements lie between the last pack boundary and `address`.
template <int kWidth, class T>
SINGE_FN u32 misalignment(const T* address) {
  return u32(reinterpret_cast<u64>(address)) / u32(sizeof(T)) % kWidth;
}

}  // namespace singe
