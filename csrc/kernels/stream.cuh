// The streaming strategy: walks the output in memory order, one aligned pack a thread.
//
// Each input finds its own elements, so it may be broadcast, misaligned, padded or concatenated. A
// boundary pack is one that crosses the end of a row of any operand. Its warp takes it in a scalar
// tail, with a lane for each element.
#pragma once

#include "concatenated.cuh"
#include "gathered.cuh"
#include "pad_gradient.cuh"
#include "padded.cuh"

namespace singe {

struct alignas(8) StreamShape {
  Index slots;  // packs, boundary packs included
  Index row_length;
  Divider<Index> slots_per_row;
  // Chunks of blocks take turns among this many distant parts of the output, which read the same
  // part of a broadcast input while L2 still holds it.
  Divider<u32> ways, chunks_per_way;
  u32 chunk_shift;
  // Each block starts `slots_per_block` after the last, and a thread's packs lie `spacing` apart.
  // So one kernel serves any size of block, and with a spacing past the end it takes one pack a
  // thread.
  u32 slots_per_block, spacing;
};

template <class Program, Walk kWalk, int kWidth, int kUnroll, class Inputs, class Outputs>
struct Stream;

template <class Program, Walk kWalk, int kWidth, int kUnroll, class... In, class... Out>
struct Stream<Program, kWalk, kWidth, kUnroll, List<In...>, List<Out...>>
    : StreamShape, In..., Out... {
  static constexpr bool kHasBoundaries = kWalk != kEven;

  struct Fetched : In::Fetched... {};

  SINGE_FN void run(u32 block = block_index()) const {
    const Index first_slot = Index(find_block(block)) * slots_per_block + thread_index();
    Index index[kUnroll];
    bool whole[kUnroll];
    Fetched fetched[kUnroll] = {};

    wait_for_previous_kernel();
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const Index slot = first_slot + u * spacing;
      whole[u] = slot < slots && covers(slot, 0, kWidth, index[u]) &&
                 (true & ... & In::template fetch<kHasBoundaries>(index[u], kWidth, fetched[u]));
    }
    // Running the tail before the whole packs are awaited overlaps the two latencies.
    if constexpr (kHasBoundaries) scalar_tail(first_slot, whole);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (whole[u]) emit<kWidth>(index[u], In::template resolve<kHasBoundaries>(fetched[u])...);
    }
  }

 private:
  SINGE_FN u32 find_block(u32 block) const {
    u32 round = block >> chunk_shift;
    const u32 within = block - (round << chunk_shift);
    const u32 way = ways.take(round), chunk = chunks_per_way.take(round);
    return (((round * ways.divisor + way) * chunks_per_way.divisor + chunk) << chunk_shift) +
           within;
  }

  // Whether `count` lanes of a slot, from `lane` on, lie inside its row; and the index of the
  // first.
  SINGE_FN bool covers(Index slot, u32 lane, u32 count, Index& index) const {
    Index row_start = 0, column = slot * kWidth + lane;
    if constexpr (kWalk == kShifted) {
      column = slots_per_row.take(slot) * kWidth + lane;
      row_start = slot * row_length;
      const auto& anchor = first_of(static_cast<const Out&>(*this)...);
      column -= misalignment<kWidth>(anchor.layout.locate(row_start).address);
    }
    index = row_start + column;
    // A column before the row has wrapped around, and fails the first test.
    return !kHasBoundaries || (column < row_length && row_length - column >= count);
  }

  template <int kLanes, class... Values>
  SINGE_FN void emit(Index index, const Values&... inputs) const {
    Results<Program, kLanes, Out...> results(inputs...);
    (Out::write(index, results.template of<Out>()), ...);
  }

  SINGE_FN void scalar_tail(Index first_slot, const bool (&whole)[kUnroll]) const {
    const u32 lane = thread_index() % kWarpSize;
    const u32 list = (thread_index() - lane) * kUnroll;
    u32 listed = 0;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const Index slot = first_slot + u * spacing;
      const bool is_boundary = !whole[u] && slot < slots;
      const u32 votes = ballot(is_boundary);
      const u32 place = list + listed + count_bits(votes & ((1u << lane) - 1));
      if (is_boundary) write_shared(place * sizeof(Index), slot);
      listed += count_bits(votes);
    }
    sync_warp();
#pragma unroll 1
    for (u32 item = lane; item < listed * kWidth; item += kWarpSize) {
      const Index slot = read_shared<Index>((list + item / kWidth) * sizeof(Index));
      Index index;
      if (!covers(slot, item % kWidth, 1, index)) continue;
      // Between rows that lie apart, L2 must read the sectors that are written in part. It does so
      // sooner if asked to.
      if constexpr (kWalk == kShifted) {
        const auto& anchor = first_of(static_cast<const Out&>(*this)...);
        if (slots > slots_per_row.divisor) prefetch_to_l2(anchor.layout.locate(index).address);
      }
      emit<1>(index, splat(In::element(index))...);
    }
  }

  template <class T>
  static SINGE_FN Splat<T> splat(const T& value) {
    return {value};
  }
};

}  // namespace singe
