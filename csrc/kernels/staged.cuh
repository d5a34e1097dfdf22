// An input's part of one tile, copied to shared memory in the input's own order.
//
// The copy moves aligned 16-byte granules and keeps every address modulo 16: the planner picks
// shared strides that are congruent to the global ones. So odd extents and misaligned views cost
// nothing here, and the staged tile is simply one more strided tensor.
#pragma once

#include "divider.cuh"
#include "operand.cuh"

namespace singe {

constexpr u32 kGranule = 16;

// Where a thread stands in its tile: which output row of it, and where the tile lies.
template <int kRank>
struct Coordinates {
  Index along[kRank];

  template <int kFirst, int kLast, class Int>
  SINGE_FN Int dot(const Int (&strides)[kRank]) const {
    Int sum = 0;
#pragma unroll
    for (int d = kFirst; d < kLast; ++d) sum += Int(along[d]) * strides[d];
    return sum;
  }
};

// `kRunRank` dims of the tile make an output row, and merge to `kColumnRank` in shared memory.
// `kLoadRank` dims number this input's own runs.
template <int kSlot, class T, int kRank, int kRunRank, int kColumnRank, int kLoadRank,
          bool kSwizzled, bool kAhead>
struct Staged {
  const T* data;
  const u8* end;
  Index strides[kRank];
  Offsets<Index, kLoadRank> run_in_global;  // in elements

  // Shared memory is addressed in bytes.
  Offsets<u32, kLoadRank> run_in_shared;
  Offsets<u32, kColumnRank> column_in_shared;
  u32 shared_strides[kRank];
  u32 shared_start, run_bytes, granules;
  Divider<u32> granules_per_run;
  u32 swizzle_shift, swizzle_mask;

  SINGE_FN void stage(const Coordinates<kRank>& origin) const {
    const T* corner = data + origin.template dot<0, kRank>(strides);
    const u32 shared_corner = corner_in_shared(origin);
#pragma unroll 1
    for (u32 item = thread_index(); item < granules; item += kThreads) {
      u32 run = item;
      const u32 skipped = granules_per_run.take(run) * kGranule;
      const u32 run_start = shared_corner + run_in_shared(run);
      const u32 lead = run_start % kGranule;
      const u8* from = reinterpret_cast<const u8*>(corner + run_in_global(run)) - lead + skipped;
      if (skipped >= lead + run_bytes) continue;
      // Tiles at the edges read past their rows, which is harmless up to the end of the storage.
      // The last granule goes by bytes: cp.async can ignore some of the 16, but reads them all.
      const u32 to = swizzle(run_start - lead + skipped);
      if (from + kGranule <= end) {
        stage_async<kAhead>(to, from);
      } else {
#pragma unroll 1
        for (u32 k = 0; from + k < end; ++k) write_shared(to + k, load(from + k));
      }
    }
  }

  template <int kLanes, int kBoxRank>
  SINGE_FN Lanes<T, kLanes> gather(const Coordinates<kRank>& origin, const Coordinates<kRank>& row,
                                   u32 column) const {
    const u32 row_start =
        corner_in_shared(origin) + row.template dot<kRunRank, kBoxRank>(shared_strides);
    Lanes<T, kLanes> lanes;
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      lanes.lane[k] = read_shared<T>(swizzle(row_start + column_in_shared(column + k)));
    }
    return lanes;
  }

 private:
  SINGE_FN u32 corner_in_shared(const Coordinates<kRank>& origin) const {
    const T* corner = data + origin.template dot<0, kRank>(strides);
    return shared_start + u32(reinterpret_cast<u64>(corner)) % kGranule;
  }

  // Neighbouring threads gather from addresses a whole pack of rows apart, often in one bank. The
  // bits that tell them apart are folded into the bits that choose a group of four banks.
  SINGE_FN u32 swizzle(u32 offset) const {
    return kSwizzled ? offset ^ (offset >> swizzle_shift & swizzle_mask) : offset;
  }
};

// A number among the inputs of a tile.
template <int kSlot, class T>
struct Unstaged : Immediate<kSlot, T> {
  template <int kRank>
  SINGE_FN void stage(const Coordinates<kRank>&) const {}

  template <int kLanes, int kBoxRank, int kRank>
  SINGE_FN Splat<T> gather(const Coordinates<kRank>&, const Coordinates<kRank>&, u32) const {
    return {this->element(0)};
  }
};

}  // namespace singe
