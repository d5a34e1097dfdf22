// A row group: the threads that hold a row, or a pack's worth of rows, as a program sees them.
// It may be part of a warp, some warps of a block, or all the blocks of a cluster.
#pragma once

#include "rescaled.cuh"

namespace singe {

SINGE_FN u32 thread_in_cluster() {
  return block_index() % kClusterBlocks * kThreads + thread_index();
}

// Each member holds `kUnroll` packs, and its lane `k` belongs to row `k % kRows`. Members are
// `kSpacing` threads apart, with those of other groups in between.
template <class Program, int kWidth, int kUnroll, int kRowsOfPack, int kSpacing>
struct RowGroup {
  static constexpr int kRows = kRowsOfPack;
  static constexpr bool kInCluster = kClusterBlocks > 1;
  static constexpr u32 kCellsPerRow =
      kInCluster ? kClusterBlocks * kThreads / kWarpSize : kWarpSize * kSpacing;
  static constexpr u32 kCells = Program::kReductions * kRows * kCellsPerRow;

  Index length;    // of a row
  u32 span;        // the threads of `kSpacing` groups
  u32 first_cell;  // alternates from row to row, as a warp may still be reading the last one's
  Index slots[kUnroll];  // the place of each pack in its row
  bool holds[kUnroll];   // whether it lies inside the row

  static SINGE_FN void prepare_cluster() {
    // One thread sets them all up. The hardware would take a warp's lanes in turn anyway.
#pragma unroll
    for (u32 index = 0; index < Program::kReductions; ++index) {
      if (thread_index() == 0) expect_bytes(barrier_of(index), kCellsPerRow * Program::kCellBytes);
    }
    sync_cluster();
  }

  // Each reduction of a program has its own `kIndex`, and so its own cells in shared memory.
  template <int kIndex, class Combiner, class Result, class ValueOf>
  SINGE_FN Lanes<Result, kRows> reduce(f64 parameter, ValueOf value_of_lane) const {
    constexpr int kRun = kWidth / kRows;
    Combiner combiner;
    combiner.parameter = parameter;
    typename Combiner::State states[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      auto state = combiner.start();
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        Lanes<typename Combiner::Value, kRun> run;
#pragma unroll
        for (int k = 0; k < kRun; ++k) run.lane[k] = value_of_lane(u * kWidth + r + k);
        if (holds[u]) state = combiner.absorb(state, run, Places<1>{{slots[u] * kRun}, 1});
      }
      states[r] = across_lanes(combiner, state, span);
    }
    if (kInCluster || span > kWarpSize) across_warps(combiner, states, kIndex);
    Lanes<Result, kRows> results;
#pragma unroll
    for (int r = 0; r < kRows; ++r) results.lane[r] = combiner.finish(states[r]);
    return results;
  }

 private:
  static SINGE_FN u32 barrier_of(u32 index) { return (kCells + index) * Program::kCellBytes; }

  // A butterfly, which leaves the same bits in every member.
  template <class Combiner, class State>
  static SINGE_FN State across_lanes(const Combiner& combiner, State state, u32 lanes) {
#pragma unroll
    for (u32 mask = kSpacing; mask < kWarpSize; mask *= 2) {
      const State other = exchange(state, mask);
      if (kInCluster || mask < lanes) state = combiner.merge(state, other);
    }
    return state;
  }

  // Each warp leaves a cell for each of its rows, and then every warp reads them all.
  template <class Combiner, class State>
  SINGE_FN void across_warps(const Combiner& combiner, State (&states)[kRows], u32 index) const {
    const u32 warp = thread_in_cluster() / kWarpSize, lane = thread_index() % kWarpSize;
    const u32 warps = kInCluster ? kCellsPerRow : span / kWarpSize, cells = warps * kSpacing;
    const auto cell = [&](int r, u32 number) {
      return (first_cell + (index * kRows + r) * kCellsPerRow + number) * Program::kCellBytes;
    };
    if constexpr (kInCluster) {
      send_to_cluster(states[0], cell(0, warp), barrier_of(index));
    } else {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (lane < kSpacing) write_shared(cell(r, warp * kSpacing + lane), states[r]);
      }
      sync_block();
    }
    const u32 own = kInCluster ? lane : (warp & -warps) * kSpacing + (lane & (cells - 1));
#pragma unroll
    for (int r = 0; r < kRows; ++r) states[r] = read_shared<State>(cell(r, own));
#pragma unroll(kInCluster ? 4 : 1)
    for (u32 more = kWarpSize; kCellsPerRow > kWarpSize && more < cells; more += kWarpSize) {
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        states[r] = combiner.merge(states[r], read_shared<State>(cell(r, own + more)));
    }
#pragma unroll
    for (State& state : states) state = across_lanes(combiner, state, cells);
  }

  // A lane writes to each block. No block ends before all that it is sent has arrived.
  template <class State>
  static SINGE_FN void send_to_cluster(State state, u32 cell, u32 barrier) {
    static_assert(kCellsPerRow % kWarpSize == 0 && kRows * kSpacing == 1);
    constexpr u32 kWords = Program::kCellBytes / sizeof(u64);
    const auto words =
        bit_cast<Lanes<u64, kWords>>(Lanes<State, Program::kCellBytes / sizeof(State)>{state});
    const u32 block = thread_index() % kWarpSize;
#pragma unroll
    for (u32 w = 0; w < kWords; ++w) {
      if (block < kClusterBlocks) store_in_block(block, cell + w * sizeof(u64), words[w], barrier);
    }
    wait_for_bytes(barrier);
  }
};

}  // namespace singe
