// A pack at any address, read as the two aligned packs that hold it.
#pragma once

#include "pack.cuh"

namespace singe {

// The first `count` bytes of a pack, one at a time. Only the last packs of a storage come here.
template <int kBytes>
SINGE_OUTLINED Words<kBytes> load_bytes(const u8* from, u32 count) {
  Words<kBytes> words = {};
#pragma unroll 1
  for (u32 at = count; at-- > 0;) {
#pragma unroll
    for (int w = kBytes / 4 - 1; w > 0; --w) {
      words.word[w] = funnel_shift(words.word[w - 1], words.word[w], 24);
    }
    words.word[0] = words.word[0] << 8 | load(from + at);
  }
  return words;
}

template <class T, int kWidth>
struct Window {
  static constexpr int kBytes = sizeof(T) * kWidth;
  static constexpr int kWords = kBytes / 4;
  static_assert(kWords > 0 && kWidth > 1);

  Words<kBytes> low, high;
  u32 shift;  // in bytes; or, from bit 8 on, the lanes that are still to be read

  // Starts reading `count` lanes of the pack at `from`, and nothing at or past `end`.
  // Aligning down is always safe, since allocations begin on a pack boundary.
  //
  // Near `end` it only notes the address, for `resolve`, and returns false. A branch here would
  // make each load wait for the one before.
  SINGE_FN bool fetch(const T* from, u32 count, const T* end) {
    const u32 skipped = misalignment<kWidth>(from);
    const T* aligned = from - skipped;
    const bool safe = aligned + 2 * kWidth <= end;
    shift = safe ? skipped * sizeof(T) : count << 8;
    low.word[0] = reinterpret_cast<u64>(from);
    high.word[0] = reinterpret_cast<u64>(from) >> 32;
    if (safe) low = load_global<kBytes>(aligned);
    if (safe && skipped + count > kWidth) high = load_global<kBytes>(aligned + kWidth);
    return safe;
  }

  SINGE_FN Pack<T, kWidth> resolve() const {
    if (shift < kBytes) return shifted();
    const auto* from = reinterpret_cast<const u8*>(u64(high.word[0]) << 32 | low.word[0]);
    return {load_bytes<kBytes>(from, (shift >> 8) * sizeof(T))};
  }

  // Registers cannot be indexed at run time, so the words move by a barrel of selects.
  SINGE_FN Pack<T, kWidth> shifted() const {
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
};

}  // namespace singe
