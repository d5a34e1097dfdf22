// A row group: the threads that hold a row, or a pack's worth of rows, as a program sees them.
#pragma once

#include "combiners.cuh"

namespace singe {

// Each member holds `kUnroll` packs, and its lane `k` belongs to row `k % kRows`. Members are
// `kSpacing` threads apart, with those of other groups in between.
template <int kWidth, int kUnroll, int kRowsOfPack, int kSpacing>
struct RowGroup {
  static constexpr int kRows = kRowsOfPack;
  static constexpr u32 kCellsPerRow = kWarpSize * kSpacing;

  Index length;         // of a row
  u32 span;             // the threads of `kSpacing` groups
  u32 first_cell;       // alternates from row to row, as a warp may still be reading the last one's
  bool holds[kUnroll];  // whether a pack lies inside the row

  // Each reduction of a program has its own `kIndex`, and so its own cells in shared memory.
  template <int kIndex, class Rule, class ValueOf>
  SINGE_FN auto reduce(ValueOf value_of_lane) const {
    constexpr int kRun = kWidth / kRows;
    Lanes<typename Rule::Value, kRows> totals;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      auto total = Rule::neutral();
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        Lanes<typename Rule::Value, kRun> run;
#pragma unroll
        for (int k = 0; k < kRun; ++k) run.lane[k] = value_of_lane(u * kWidth + r + k);
        if (holds[u]) total = Rule::combine(total, combine_tree<Rule, 0, kRun>(run));
      }
      totals.lane[r] = across_lanes<Rule>(total, span);
    }
    if (span > kWarpSize) across_warps<Rule>(totals.lane, kIndex);
    if constexpr (kSame<Rule, Mean<typename Rule::Value>>) {
#pragma unroll
      for (auto& total : totals.lane) total /= length;
    }
    return totals;
  }

 private:
  // A butterfly, which leaves the same bits in every member.
  template <class Rule, class T>
  static SINGE_FN T across_lanes(T value, u32 lanes) {
#pragma unroll
    for (u32 mask = kSpacing; mask < kWarpSize; mask *= 2) {
      const T other = exchange(value, mask);
      if (mask < lanes) value = Rule::combine(value, other);
    }
    return value;
  }

  // Each warp leaves a cell for each of its rows, and then every warp reads them all.
  template <class Rule, class T>
  SINGE_FN void across_warps(T (&totals)[kRows], u32 index) const {
    const u32 warp = thread_index() / kWarpSize, lane = thread_index() % kWarpSize;
    const u32 warps = span / kWarpSize, cells = warps * kSpacing;
    const auto cell = [&](int r, u32 number) {
      return (first_cell + (index * kRows + r) * kCellsPerRow + number) * sizeof(f64);
    };
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (lane < kSpacing) write_shared(cell(r, warp * kSpacing + lane), totals[r]);
    }
    sync_block();
    const u32 own = (warp & -warps) * kSpacing + (lane & (cells - 1));
#pragma unroll
    for (int r = 0; r < kRows; ++r) totals[r] = read_shared<T>(cell(r, own));
#pragma unroll 1
    for (u32 more = kWarpSize; kSpacing > 1 && more < cells; more += kWarpSize) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        totals[r] = Rule::combine(totals[r], read_shared<T>(cell(r, own + more)));
      }
    }
#pragma unroll
    for (T& total : totals) total = across_lanes<Rule>(total, cells);
  }
};

}  // namespace singe
