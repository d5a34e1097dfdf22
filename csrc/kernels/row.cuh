// The row strategy, for programs that reduce a row and then use the result: norms and softmax.
// Some threads hold a whole row in registers, so it is read once however many steps there are.
#pragma once

#include "combiners.cuh"
#include "matrix.cuh"
#include "operand.cuh"

namespace singe {

struct alignas(8) RowShape {
  Index rows, slots_per_row;
  u32 lane_bits;  // log2 of the threads that share a row
};

// The threads of one row, as a program sees them.
template <int kWidth, int kUnroll>
struct Team {
  static constexpr int kLanes = kWidth * kUnroll;

  u32 size;
  bool holds[kUnroll];  // whether a pack lies inside the row

  // Each reduction of a program has its own `kStep`, and so its own cells in shared memory.
  template <int kStep, class Rule, class Values>
  SINGE_FN auto reduce(const Values& values) const {
    using T = typename Rule::Value;
    T total = Rule::neutral();
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      Lanes<T, kWidth> pack;
#pragma unroll
      for (int k = 0; k < kWidth; ++k) pack.lane[k] = values[u * kWidth + k];
      if (holds[u]) total = Rule::combine(total, combine_tree<Rule, 0, kWidth>(pack));
    }
    total = across_lanes<Rule>(total, size);
    if (size <= kWarpSize) return total;

    const u32 warp = thread_index() / kWarpSize, warps = size / kWarpSize;
    const auto cell = [](u32 of_warp) { return (kStep * kWarpSize + of_warp) * sizeof(f64); };
    if (thread_index() % kWarpSize == 0) write_shared(cell(warp), total);
    sync_block();
    const u32 teammate = (warp & -warps) + (thread_index() & (warps - 1));
    return across_lanes<Rule>(read_shared<T>(cell(teammate)), warps);
  }

 private:
  // A butterfly, which leaves the same bits in every lane.
  template <class Rule, class T>
  static SINGE_FN T across_lanes(T value, u32 lanes) {
#pragma unroll
    for (u32 mask = 1; mask < kWarpSize; mask *= 2) {
      const T other = exchange(value, mask);
      if (mask < lanes) value = Rule::combine(value, other);
    }
    return value;
  }
};

template <class Program, int kWidth, int kUnroll, class Inputs, class Outputs>
struct Row;

template <class Program, int kWidth, int kUnroll, class... In, class... Out>
struct Row<Program, kWidth, kUnroll, List<In...>, List<Out...>> : RowShape, In..., Out... {
  static constexpr int kLanes = kWidth * kUnroll;

  struct Fetched : In::Fetched... {};
  struct Written : Out::template Result<kLanes>... {};

  SINGE_FN void run() const {
    Team<kWidth, kUnroll> team = {1u << lane_bits};
    const Index row =
        Index(block_index()) * (kThreads >> lane_bits) + (thread_index() >> lane_bits);
    Cell cells[kUnroll];
    Fetched fetched[kUnroll] = {};

    wait_for_previous_kernel();
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const Index slot = (thread_index() & (team.size - 1)) + u * team.size;
      cells[u] = {slot * kWidth, row};
      team.holds[u] = row < rows && slot < slots_per_row;
      if (team.holds[u]) (In::template fetch<false>(cells[u], kWidth, fetched[u]), ...);
    }
    Written written;
    Program::run(team, lanes_of<In>(fetched)...,
                 static_cast<typename Out::template Result<kLanes>&>(written).lane...);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (team.holds[u]) (write<Out>(cells[u], u, written), ...);
    }
  }

 private:
  template <class One>
  SINGE_FN auto lanes_of(const Fetched (&fetched)[kUnroll]) const {
    Lanes<decltype(One::resolve(fetched[0])[0]), kLanes> lanes;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const auto pack = One::resolve(fetched[u]);
#pragma unroll
      for (int k = 0; k < kWidth; ++k) lanes.lane[u * kWidth + k] = pack[k];
    }
    return lanes;
  }

  template <class One>
  SINGE_FN void write(Cell cell, int u, const typename One::template Result<kLanes>& all) const {
    typename One::template Result<kWidth> pack;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) pack.lane[k] = all[u * kWidth + k];
    One::write(cell, pack);
  }
};

}  // namespace singe
