// A pack at any address, read as the two aligned packs that hold it.
#pragma once

#include "pack.cuh"

namespace singe {

template <class T, int kWidth>
struct Window {
  static constexpr int kBytes = sizeof(T) * kWidth;
  static constexpr int kWords = kBytes / 4;
  static_assert(kWords > 0 && kWidth > 1);

  Words<kBytes> low, high;
  u32 shift;  // in bytes

  // Reads at least `count` elements at `from`, and nothing at or past `end`. Aligning down is
  // always safe, since allocations begin on a pack boundary.
  SINGE_FN void fetch(const T* from, u32 count, const T* end) {
    const u32 skipped = misalignment<kWidth>(from);
    const T* aligned = from - skipped;
    if (aligned + 2 * kWidth <= end) {
      shift = skipped * sizeof(T);
      low = load_global<kBytes>(aligned);
      if (skipped + count > kWidth) high = load_global<kBytes>(aligned + kWidth);
    } else {
      fetch_by_bytes(reinterpret_cast<const u8*>(from), count * sizeof(T));
    }
  }

  // Registers cannot be indexed at run time, so the words move by a barrel of selects.
  SINGE_FN Pack<T, kWidth> resolve() const {
    u32 word[2 * kWords];
#pragma unroll
    for (int w = 0; w < kWords; ++w) word[w] = low.word[w], word[kWords + w] = high.word[w];
#pragma unroll
    for (int step = kWords / 2; step > 0 && step * 4 >= int(sizeof(T)); step /= 2) {
#pragma unroll
      for (int w = 0; w < kWords + step; ++w) word[w] = shift & step * 4 ? word[w + step] : word[w];
    }
    Pack<T, kWidth> pack;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      pack.words.word[w] = sizeof(T) < 4 ? funnel_shift(word[w], word[w + 1], shift * 8) : word[w];
    }
    return pack;
  }

 private:
  // Only the last packs of a storage come here, so this is written to be short.
  SINGE_FN void fetch_by_bytes(const u8* from, u32 bytes) {
    shift = 0;
#pragma unroll 1
    while (bytes-- > 0) {
#pragma unroll
      for (int w = kWords - 1; w > 0; --w) {
        low.word[w] = funnel_shift(low.word[w - 1], low.word[w], 24);
      }
      low.word[0] = low.word[0] << 8 | load(from + bytes);
    }
  }
};

}  // namespace singe
