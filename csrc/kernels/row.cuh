// The row strategy, for programs that reduce a row and then use the result: norms and softmax.
// Some threads hold a whole row in registers, so it is read once however many steps there are.
// A long row takes the threads of a cluster.
//
// Where an operand's rows lie side by side in memory, so do the threads that hold them. If the
// outputs' rows do, packs run across rows as well, with one element of each.
//
// It can also sum a value over rows, as the gradient of a weight needs. A row group then takes
// many rows in turn, and leaves its own sums for a reduction to finish.
#pragma once

#include "gathered.cuh"
#include "matrix.cuh"
#include "row_division.cuh"
#include "row_group.cuh"

namespace singe {

struct alignas(8) RowShape {
  Index rows, slots_per_row;  // the one on the packed side counts packs
  u32 lane_bits;              // log2 of the threads that share a row, rounded up in a cluster
  u32 groups_of_cluster;      // or of a block, so that one kernel serves blocks of any size
  u32 groups;                 // that take the rows in turn, if an output is summed
};

template <int kSlot, class Sum>
struct Summed {
  using T = Sum;
  template <int kLanes>
  struct Result : Lanes<T, kLanes> {};

  T* data;  // a dense row for each group
};

template <class Out>
constexpr bool kIsSummed = false;
template <int kSlot, class T>
constexpr bool kIsSummed<Summed<kSlot, T>> = true;

// `kRowInvariant` has the bit of each input that stands still along a row. Those are loaded once,
// and then the compiler also computes once what depends on them alone.
template <class Program, Along kAlong, int kWidth, int kUnroll, int kSpacing, u32 kRowInvariant,
          class Inputs, class Outputs>
struct Row;

template <class Program, Along kAlong, int kWidth, int kUnroll, int kSpacing, u32 kRowInvariant,
          class... In, class... Out>
struct Row<Program, kAlong, kWidth, kUnroll, kSpacing, kRowInvariant, List<In...>, List<Out...>>
    : RowShape, In..., Out... {
  static constexpr int kLanes = kWidth * kUnroll;

  using Group = RowGroup<Program, kWidth, kUnroll, kAlong == kKept ? kWidth : 1, kSpacing>;
  struct Fetched : In::Fetched... {};
  struct Held {
    Fetched packs[kUnroll];
  };
  struct Written : Out::template Result<kLanes>... {};

  SINGE_FN void run() const {
    const Index group = Index(block_index() / kClusterBlocks) * groups_of_cluster +
                        (thread_in_cluster() / kSpacing >> lane_bits) * kSpacing +
                        thread_index() % kSpacing;
    Written sums = {};
    wait_for_previous_kernel();
    if constexpr ((kIsSummed<Out> || ...)) {
      Index row = group < groups ? group : rows;
      Held next = fetch(row);
      u32 first_cell = 0;
#pragma unroll 1
      for (Index done = 0; done < rows; done += groups, row += groups) {
        const Held held = next;
        next = fetch(row + groups);
        process(row, held, first_cell, sums);
        first_cell ^= Group::kCells;
      }
      if (group < groups) (write_sums<Out>(group, sums), ...);
    } else {
      const Held held = fetch(group);
      if constexpr (Group::kInCluster) Group::prepare_cluster();
      process(group, held, 0, sums);
    }
  }

  // For another kernel's prologue, of which every block runs all the rows.
  SINGE_FN void run_in_block() const {
    const Index row = thread_index() >> lane_bits;
    Written sums = {};
    process(row, fetch(row), 0, sums);
  }

 private:
  SINGE_FN Index slot_of(int u) const {
    if constexpr (Group::kInCluster) return thread_in_cluster() + u * kClusterBlocks * kThreads;
    return (thread_in_cluster() / kSpacing & ((1u << lane_bits) - 1)) + (Index(u) << lane_bits);
  }

  SINGE_FN bool holds(Index row, int u) const { return row < rows && slot_of(u) < slots_per_row; }

  SINGE_FN Cell cell_of(Index row, int u) const {
    return kAlong == kKept ? Cell{row * kWidth, slot_of(u)} : Cell{slot_of(u) * kWidth, row};
  }

  template <class One>
  static constexpr bool kIsRowInvariant = kRowInvariant & kSlotBit<One>;

  // Row-invariant inputs come last. Spilling one waits for its load, and would hold up the others.
  SINGE_FN Held fetch(Index row) const {
    Held held = {};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) fetch_pack<false>(row, u, held);
    fetch_pack<true>(row, 0, held);
    return held;
  }

  template <bool kInvariants>
  SINGE_FN void fetch_pack(Index row, int u, Held& held) const {
    if (!holds(row, u)) return;
    const Cell cell = cell_of(row, u);
    (void(kIsRowInvariant<In> == kInvariants &&
          In::template fetch<false>(cell, kWidth, held.packs[u])),
     ...);
  }

  SINGE_FN void process(Index row, const Held& held, u32 first_cell, Written& sums) const {
    Group group = {slots_per_row * (kWidth / Group::kRows), u32(kSpacing) << lane_bits, first_cell};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) group.slots[u] = slot_of(u), group.holds[u] = holds(row, u);
    Written written;
    Program::run(group, lanes_of<In>(held.packs)...,
                 static_cast<typename Out::template Result<kLanes>&>(written).lane...);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (group.holds[u]) (keep<Out>(row, u, written, sums), ...);
    }
  }

  template <class One>
  SINGE_FN auto lanes_of(const Fetched (&fetched)[kUnroll]) const {
    Lanes<decltype(One::resolve(fetched[0])[0]), kLanes> lanes;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const auto pack = One::resolve(fetched[kIsRowInvariant<One> ? 0 : u]);
#pragma unroll
      for (int k = 0; k < kWidth; ++k) lanes.lane[u * kWidth + k] = pack[k];
    }
    return lanes;
  }

  template <class One, class All = typename One::template Result<kLanes>>
  SINGE_FN void keep(Index row, int u, const Written& written, Written& sums) const {
    typename One::template Result<kWidth> pack;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      pack.lane[k] = static_cast<const All&>(written)[u * kWidth + k];
      if constexpr (kIsSummed<One>) static_cast<All&>(sums).lane[u * kWidth + k] += pack[k];
    }
    if constexpr (!kIsSummed<One>) One::write(cell_of(row, u), pack);
  }

  template <class One>
  SINGE_FN void write_sums(Index group, const typename One::template Result<kLanes>& sums) const {
    if constexpr (kIsSummed<One>) {
      using T = typename One::T;
      constexpr int kPart = kWidth * sizeof(T) > 16 ? 16 / sizeof(T) : kWidth;
#pragma unroll
      for (int first = 0; first < kLanes; first += kPart) {
        const Index slot = slot_of(first / kWidth);
        T* to = One::data + (group * slots_per_row + slot) * kWidth + first % kWidth;
        if (slot < slots_per_row) store_global(to, Pack<T, kPart>::of(&sums.lane[first]).words);
      }
    }
  }
};

}  // namespace singe
