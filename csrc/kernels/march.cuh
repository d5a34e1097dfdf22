// The marching strategy, for copies whose runs are too short for packs.
//
// Such a copy goes by elements, and locating one costs many times as much as moving it. But along a
// dim that is neither padded nor concatenated, every layout is linear. So a thread locates the
// elements of one pack, and then moves those at many steps along such a dim, for an addition each.
#pragma once

#include "concatenated.cuh"
#include "operand.cuh"
#include "padded.cuh"

namespace singe {

// With `kHasGaps`, the output has short rows that start or end within sectors.
template <int kWidth, int kUnroll, bool kHasGaps, class In, class Out>
struct March {
  In in;
  Out out;
  // A plane is the elements of the marched dim and all faster ones. Only a sole plane may end
  // within a pack.
  Index planes, plane_length;
  Divider<Index> packs_per_step, turns_per_plane;
  Index leap;  // the places along the dim that a step spans
  Index in_stride, out_stride;
  u32 dim;
  u32 steps;  // of a turn, which is what one thread takes

  SINGE_FN void run() const {
    Index plane = Index(block_index()) * kThreads + thread_index();
    const Index pack = packs_per_step.take(plane), turn = turns_per_plane.take(plane);
    const Index step = packs_per_step.divisor * kWidth;
    const Index start = turn * steps * step + pack * kWidth;
    if (plane >= planes || start >= plane_length) return;
    const Index first = plane * plane_length + start, left = plane_length - start;
    const u32 count =
        smaller<Index>(packs_per_step.quotient(left / kWidth + packs_per_step.divisor - 1), steps);

    Line from[kWidth];
    bool is_hole[kWidth];
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      from[k] = line_of(in.layout, first + k, in_stride);
      if constexpr (kHasHoles) {
        // Reading any element costs less than a branch.
        is_hole[k] = !from[k].start;
        if (is_hole[k]) from[k] = {in.layout.data, 0};
      }
    }
    const Line to = line_of(out.layout, first, out_stride);

    wait_for_previous_kernel();
#pragma unroll 1
    for (u32 done = 0; done < count; done += kUnroll) {
      // L2 must read a sector before a part of it is written, and it does so sooner if asked to.
      if constexpr (kHasGaps) {
#pragma unroll
        for (u32 u = 0; u < kUnroll; ++u) prefetch_to_l2(to.at(smaller(done + u, count - 1)));
      }
      Lanes<T, kWidth> held[kUnroll];
#pragma unroll
      for (u32 u = 0; u < kUnroll; ++u) {
#pragma unroll
        for (int k = 0; k < kWidth; ++k)
          held[u].lane[k] = load(from[k].at(smaller(done + u, count - 1)));
      }
#pragma unroll
      for (u32 u = 0; u < kUnroll; ++u) {
        if constexpr (kHasHoles) {
#pragma unroll
          for (int k = 0; k < kWidth; ++k)
            held[u].lane[k] = is_hole[k] ? in.layout.fill() : held[u][k];
        }
        T* address = const_cast<T*>(computed_here(to.at(smaller(done + u, count - 1))));
        if (done + u < count) store_global(address, Pack<T, kWidth>::of(held[u]).words);
      }
    }
    if (kWidth > 1 && count < steps) write_by_elements(first + count * step, first + left);
  }

 private:
  using T = typename In::T;
  static constexpr bool kHasHoles = decltype(In::layout)::kHasHoles;

  // The elements that lie whole steps apart.
  struct Line {
    const T* start;
    Index step_bytes;

    SINGE_FN const T* at(u32 step) const {
      return reinterpret_cast<const T*>(reinterpret_cast<const u8*>(start) +
                                        u64(step) * step_bytes);
    }
  };

  template <class Layout>
  SINGE_FN Line line_of(const Layout& layout, Index index, Index stride) const {
    return {layout.locate(index).address, Index(stride * leap * sizeof(T))};
  }

  template <int kRank, int kDim, int kCapacity, int kSearched, bool kDiverges>
  SINGE_FN Line line_of(const Concatenated<T, kRank, kDim, kCapacity, kSearched, kDiverges>& layout,
                        Index index, Index) const {
    return {layout.locate(index).address, Index(layout.stride_at(index, dim) * leap * sizeof(T))};
  }

  SINGE_FN void write_by_elements(Index start, Index stop) const {
#pragma unroll 1
    for (Index index = start; index < stop; ++index)
      store(out.layout.locate(index).address, in.element(index));
  }
};

}  // namespace singe
