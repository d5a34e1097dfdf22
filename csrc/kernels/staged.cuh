// An input's part of one tile, copied to shared memory in the input's own order. There it is simply
// one more strided tensor.
#pragma once

#include "divider.cuh"
#include "operand.cuh"
#include "padded.cuh"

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

// Where that part lies in shared memory, in bytes. `kRunRank` dims of the tile make an output row,
// and here they merge to `kColumnRank`. With `kWrapsOnce`, a pack meets at most two runs of the
// first.
template <int kRank, int kRunRank, int kColumnRank, bool kWrapsOnce, bool kSwizzled>
struct InShared {
  Offsets<u32, kColumnRank> columns;
  u32 strides[kRank];
  u32 start, swizzle_shift, swizzle_mask;

  template <class T, int kLanes, int kBoxRank>
  SINGE_FN Lanes<T, kLanes> gather(u32 corner, const Coordinates<kRank>& row, u32 column) const {
    const u32 row_start = corner + row.template dot<kRunRank, kBoxRank>(strides);
    Lanes<T, kLanes> lanes;
    if constexpr (kWrapsOnce && kLanes > 1) {
      const u32 stride = columns.dims[0].jump, left = columns.run(column);
      const u32 before = row_start + columns(column);
      const u32 after = row_start + columns(column + kLanes - 1) - (kLanes - 1) * stride;
#pragma unroll
      for (u32 k = 0; k < kLanes; ++k)
        lanes.lane[k] = read_shared<T>(swizzle((k < left ? before : after) + k * stride));
    } else {
#pragma unroll
      for (int k = 0; k < kLanes; ++k)
        lanes.lane[k] = read_shared<T>(swizzle(row_start + columns(column + k)));
    }
    return lanes;
  }

  // Neighbouring threads gather from addresses a whole pack of rows apart, often in one bank. The
  // bits that tell them apart are folded into the bits that choose a group of four banks.
  SINGE_FN u32 swizzle(u32 offset) const {
    return kSwizzled ? offset ^ (offset >> swizzle_shift & swizzle_mask) : offset;
  }
};

// A strided input, whose runs `kLoadRank` dims number.
//
// The copy moves aligned 16-byte granules and keeps every address modulo 16: the planner picks
// shared strides that are congruent to the global ones. So odd extents and misaligned views cost
// nothing here.
template <int kSlot, class T, int kRank, int kLoadRank, bool kAhead, class Shared>
struct Staged {
  const T* data;
  const u8* end;
  Index strides[kRank];
  Offsets<Index, kLoadRank> run_in_global;  // in elements
  Offsets<u32, kLoadRank> run_in_shared;
  u32 run_bytes, granules;
  Divider<u32> granules_per_run;
  Shared shared;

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
      const u32 to = shared.swizzle(run_start - lead + skipped);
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
    return shared.template gather<T, kLanes, kBoxRank>(corner_in_shared(origin), row, column);
  }

 private:
  SINGE_FN u32 corner_in_shared(const Coordinates<kRank>& origin) const {
    const T* corner = data + origin.template dot<0, kRank>(strides);
    return shared.start + u32(reinterpret_cast<u64>(corner)) % kGranule;
  }
};

// A padded or concatenated input. `Source` is an `Input` with its dims in memory order, and its
// packs pass through registers. So the borders and seams are in place before the tile is gathered.
template <class Source, int kWidth, int kRank, int kLoadRank, class Shared>
struct Spliced {
  using T = typename Source::T;
  static constexpr int kUnroll = 2;

  Source source;
  Index periods[kRank];  // the strides of the source's flat index
  Offsets<Index, kLoadRank> run_in_source;
  Index elements;
  Divider<Index> row_length;  // of the source
  u32 packs;
  Divider<u32> packs_per_run;
  Shared shared;

  SINGE_FN void stage(const Coordinates<kRank>& origin) const {
    const Index corner = origin.template dot<0, kRank>(periods);
    const Index left = (row_length.quotient(corner) + 1) * row_length.divisor - corner;
#pragma unroll 1
    for (u32 first = thread_index(); first < packs; first += kUnroll * kThreads) {
      typename Source::Fetched fetched[kUnroll] = {};
      bool whole[kUnroll];
      u32 broken = 0;
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const auto [index, count] = find_pack(first + u * kThreads, corner, left);
        whole[u] = count > 0 && source.template fetch<true>(index, count, fetched[u]);
        broken |= u32(count > 0 && !whole[u]) << u;
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (!whole[u]) continue;
        store_shared(place_of(first + u * kThreads),
                     Pack<T, kWidth>::of(source.template resolve<true>(fetched[u])).words);
      }
#pragma unroll 1
      for (; broken != 0; broken &= broken - 1) {
        const u32 pack = first + lowest_set_bit(broken) * kThreads;
        const auto [index, count] = find_pack(pack, corner, left);
        Lanes<T, kWidth> lanes = {};
#pragma unroll
        for (u32 k = 0; k < kWidth; ++k) {
          if (k < count) lanes.lane[k] = element_in_row(source.layout, index, k);
        }
        store_shared(place_of(pack), Pack<T, kWidth>::of(lanes).words);
      }
    }
  }

  template <int kLanes, int kBoxRank>
  SINGE_FN Lanes<T, kLanes> gather(const Coordinates<kRank>&, const Coordinates<kRank>& row,
                                   u32 column) const {
    return shared.template gather<T, kLanes, kBoxRank>(shared.start, row, column);
  }

 private:
  struct Span {
    Index index;
    u32 count;
  };

  // The source's rows have `left` elements from the tile's corner on. A tile that overhangs another
  // dim reads elements that nothing gathers.
  SINGE_FN Span find_pack(u32 pack, Index corner, Index left) const {
    u32 run = pack;
    const Index column = packs_per_run.take(run) * kWidth;
    const Index index = corner + run_in_source(run) + column;
    const bool exists = pack < packs && column < left && index < elements;
    return {index, exists ? u32(smaller<Index>(left - column, kWidth)) : 0};
  }

  template <class Layout>
  static SINGE_FN T element_in_row(const Layout& layout, Index index, u32 k) {
    return layout.element(index + k);
  }

  // The compiler then locates the row once for all lanes.
  template <int kDims, Border kBorder>
  static SINGE_FN T element_in_row(const Padded<T, kDims, kBorder>& layout, Index index, u32 k) {
    const RowPlace place = layout.row_of(index);
    return layout.element_in(place.offset, place.column + k);
  }

  SINGE_FN u32 place_of(u32 pack) const {
    return shared.swizzle(shared.start + pack * kWidth * sizeof(T));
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
