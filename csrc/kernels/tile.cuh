// The tiled strategy, for inputs whose fastest dims are not the output's.
//
// A block takes a box that is long in the fast dims of every operand. It reads the inputs in their
// order and writes the outputs in theirs, through shared memory. A box may span any number of dims,
// so 2-D transposes, 3-channel interleaves and high-rank permutations are all this one kernel.
#pragma once

#include "staged.cuh"

namespace singe {

// Dims come in three groups: the first `kRunRank` make a dense row of the outputs, those up to
// `kBoxRank` number the rows of a tile, and a tile is one element thick in the others.
template <int kRank>
struct alignas(8) TileShape {
  struct {
    Divider<u32> tiles;
    Divider<u32> extent;  // of a tile
    u32 last_extent;      // of the last tile
  } dims[kRank];
  u32 rows;
  u32 run_scale;  // the elements of a row for each step of its slowest dim
  Divider<u32> packs_per_row;
};

template <int kSlot, class T, int kRank, Access kAccess>
struct TileOutput {
  template <int kLanes>
  struct Result : Lanes<T, kLanes> {};

  T* data;
  Index strides[kRank];

  template <int kRunRank, int kBoxRank>
  SINGE_FN T* row_start(const Coordinates<kRank>& origin, const Coordinates<kRank>& row) const {
    return data + Index(origin.template dot<0, kRank>(strides) +
                        row.template dot<kRunRank, kBoxRank>(strides));
  }

  template <int kLanes>
  SINGE_FN void write(T* start, u32 column, const Result<kLanes>& result) const {
    if constexpr (kAccess == kAligned) {
      store_global(start + column, Pack<T, kLanes>::of(result).words);
    } else {
#pragma unroll
      for (int k = 0; k < kLanes; ++k) store(start + (column + k) * strides[0], result[k]);
    }
  }
};

template <class Program, Walk kWalk, int kWidth, int kRunRank, int kBoxRank, int kRank,
          class Inputs, class Outputs>
struct Tile;

template <class Program, Walk kWalk, int kWidth, int kRunRank, int kBoxRank, int kRank, class... In,
          class... Out>
struct Tile<Program, kWalk, kWidth, kRunRank, kBoxRank, kRank, List<In...>, List<Out...>>
    : TileShape<kRank>, In..., Out... {
  using Shape = TileShape<kRank>;
  using Point = Coordinates<kRank>;

  struct Box {
    Point origin;
    u32 extents[kRank];
  };

  // One output row of the box: whole packs cover columns [head, head + body).
  struct Row {
    Point point;
    u32 head, body, length;
  };

  SINGE_FN void run() const {
    const Box box = find_box();
    wait_for_previous_kernel();
    (In::stage(box.origin), ...);
    wait_for_staging();
    sync_block();

#pragma unroll 1
    for (u32 item = thread_index(); item < Shape::rows * Shape::packs_per_row.divisor;
         item += kThreads) {
      u32 number = item;
      const u32 column = Shape::packs_per_row.take(number) * kWidth;
      const Row row = find_row(box, number);
      if (column < row.body) emit<kWidth>(box, row, row.head + column);
    }
    if constexpr (kWalk != kEven) write_row_ends(box);
  }

 private:
  SINGE_FN Box find_box() const {
    Box box;
    u32 number = block_index();
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      const auto& dim = Shape::dims[d];
      const u32 tile = d + 1 < kRank ? dim.tiles.take(number) : number;
      box.origin.along[d] = Index(tile) * dim.extent.divisor;
      box.extents[d] = tile + 1 == dim.tiles.divisor ? dim.last_extent : dim.extent.divisor;
    }
    return box;
  }

  // A row outside the tensor has no length.
  SINGE_FN Row find_row(const Box& box, u32 number) const {
    Row row = {};
    row.length = box.extents[kRunRank - 1] * Shape::run_scale;
#pragma unroll
    for (int d = kRunRank; d < kBoxRank; ++d) {
      row.point.along[d] = d + 1 < kBoxRank ? Shape::dims[d].extent.take(number) : number;
      if (row.point.along[d] >= box.extents[d]) row.length = 0;
    }
    if constexpr (kWalk == kShifted) {
      const auto& anchor = first_of(static_cast<const Out&>(*this)...);
      const auto* start = anchor.template row_start<kRunRank, kBoxRank>(box.origin, row.point);
      row.head = smaller((kWidth - misalignment<kWidth>(start)) % kWidth, row.length);
    }
    row.body = kWalk == kEven ? row.length : (row.length - row.head) / kWidth * kWidth;
    return row;
  }

  // Adjacent threads take the elements that whole packs left over, so that they share a request.
  SINGE_FN void write_row_ends(const Box& box) const {
#pragma unroll 1
    for (u32 item = thread_index(); item < Shape::rows * kWidth; item += kThreads) {
      const Row row = find_row(box, item / kWidth);
#pragma unroll 1
      for (u32 spare = item % kWidth; spare < row.length - row.body; spare += kWidth) {
        emit<1>(box, row, spare < row.head ? spare : spare + row.body);
      }
    }
  }

  template <int kLanes>
  SINGE_FN void emit(const Box& box, const Row& row, u32 column) const {
    Results<Program, kLanes, Out...> results(
        In::template gather<kLanes, kBoxRank>(box.origin, row.point, column)...);
    (Out::write(Out::template row_start<kRunRank, kBoxRank>(box.origin, row.point), column,
                results.template of<Out>()),
     ...);
  }
};

}  // namespace singe
