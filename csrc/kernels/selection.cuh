// The largest, the k-th largest and the sum of what a block's threads hold. All work on integers,
// so no result depends on which thread holds what.
#pragma once

#include "pack.cuh"

namespace singe {

constexpr u32 kWarpsOfBlock = kThreads / kWarpSize;
constexpr u32 kRadixBits = 8, kBins = 1 << kRadixBits;

// Offsets in shared memory, whose first `kSelectionBytes` belong to this file.
constexpr u32 kWarpCells = 0;
constexpr u32 kHistogram = kWarpCells + kWarpSize * sizeof(u64);
constexpr u32 kChosenBin = kHistogram + kBins * sizeof(u32);
constexpr u32 kSelectionBytes = kChosenBin + 8;

// An integer that sorts as the float does, with both zeros as one.
SINGE_FN u32 to_key(f32 value) {
  const u32 bits = bit_cast<u32>(value + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

SINGE_FN f32 from_key(u32 key) { return bit_cast<f32>(key >> 31 ? key ^ 1u << 31 : ~key); }

SINGE_FN u64 max_in_warp(u64 value) {
  const u32 high = max_in_warp(u32(value >> 32));
  return u64(high) << 32 | max_in_warp(value >> 32 == high ? u32(value) : 0u);
}

SINGE_FN u64 sum_in_warp(u64 value) {
  constexpr u32 kBits = 22;  // few enough that a warp's sum fits a word
  u64 sum = 0;
#pragma unroll
  for (u32 shift = 0; shift < 64; shift += kBits)
    sum += u64(sum_in_warp(u32(value >> shift) % (1 << kBits))) << shift;
  return sum;
}

// Gives each lane the value of the warp of its number, or zero.
template <class T>
SINGE_FN T transpose_warps(T value) {
  const u32 warp = thread_index() / kWarpSize, lane = thread_index() % kWarpSize;
  sync_block();
  if (lane == 0) write_shared(kWarpCells + warp * sizeof(T), value);
  sync_block();
  return lane < kWarpsOfBlock ? read_shared<T>(kWarpCells + lane * sizeof(T)) : 0;
}

template <class T>
SINGE_FN T max_in_block(T value) {
  return max_in_warp(transpose_warps(max_in_warp(value)));
}

SINGE_FN u64 sum_in_block(u64 value) { return sum_in_warp(transpose_warps(sum_in_warp(value))); }

struct ChosenBin {
  u32 digit;
  u32 rank;  // of the wanted key in the bin, from the top; zero if the whole bin is wanted
};

// One warp finds the bin of the key of `rank`, and empties the histogram.
SINGE_FN void choose_bin(u32 rank) {
  constexpr u32 kOwned = kBins / kWarpSize;
  const u32 lane = thread_index();
  u32 counts[kOwned], total = 0, above = 0;
#pragma unroll
  for (u32 b = 0; b < kOwned; ++b) {
    const u32 bin = kHistogram + (lane * kOwned + b) * sizeof(u32);
    total += counts[b] = read_shared<u32>(bin);
    write_shared(bin, 0u);
  }
#pragma unroll
  for (u32 mask = 1; mask < kWarpSize; mask *= 2) {
    const u32 other = shuffle_xor(total, mask);
    if (!(lane & mask)) above += other;
    total += other;
  }
  if (total < rank && lane == 0) write_shared(kChosenBin, ChosenBin{0, 0});
#pragma unroll
  for (u32 b = kOwned; b-- > 0; above += counts[b]) {
    if (above >= rank || above + counts[b] < rank) continue;
    const bool whole = above + counts[b] == rank;
    write_shared(kChosenBin, ChosenBin{lane * kOwned + b, whole ? 0 : rank - above});
  }
}

// A threshold that only the `k` largest keys and their ties reach, or zero if there are fewer.
// `for_each_key(f)` calls `f` on each of the thread's keys.
template <class ForEachKey>
SINGE_FN u32 radix_select(u32 k, ForEachKey for_each_key) {
  for (u32 bin = thread_index(); bin < kBins; bin += kThreads)
    write_shared(kHistogram + bin * sizeof(u32), 0u);
  sync_block();
  u32 prefix = 0;
#pragma unroll 1
  for (int shift = 32 - kRadixBits; shift >= 0 && k > 0; shift -= kRadixBits) {
    for_each_key([&](u32 key) {
      const u32 digit = (key ^ prefix) >> shift;
      if (digit < kBins) increment_shared(kHistogram + digit * sizeof(u32));
    });
    sync_block();
    if (thread_index() < kWarpSize) choose_bin(k);
    sync_block();
    const ChosenBin bin = read_shared<ChosenBin>(kChosenBin);
    prefix |= bin.digit << shift;
    k = bin.rank;
  }
  return prefix;
}

}  // namespace singe
