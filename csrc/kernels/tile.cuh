// The tiled strategy, for inputs whose fastest dims are not the output's.
//
// A block takes a box that is long in the fast dims of every operand. It reads the inputs in their
// order and writes the outputs in theirs, through shared memory. A box may span any number of dims,
// so 2-D transposes, 3-channel interleaves and high-rank permutations are all this one kernel.
#pragma once

#include "concatenated.cuh"
#include "staged.cuh"

namespace singe {

// Dims come in three groups: the first `kRunRank` make a dense row of the outputs, those up to
// `kBoxRank` number the rows of a tile, and a tile is one element thick in the others.
template <int kRank>
struct alignas(8) TileShape {
  struct {
    Divider<u32> period;  // the blocks that go by before the tile moves along this dim
    Divider<u32> tiles;
    Divider<u32> extent;  // of a tile
    u32 last_extent;      // of the last tile
  } dims[kRank];
  u32 rows;
  u32 run_scale;  // the elements of a row for each step of its slowest dim
  Divider<u32> packs_per_row;
  // In a shifted walk, a tile takes over each row at a multiple of this many elements in memory,
  // and stages a little past its end to make up for it. So no two blocks write to one sector.
  u32 handover;
  // Whether the tensor's rows may start or end within a sector.
  u32 shares_sectors;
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
    u32 columns;  // to the end of the tensor's rows, or else past all that this tile takes
    bool starts_rows;
  };

  // One output row of the box: whole packs cover columns [head, head + body), and `tail` follow.
  struct Row {
    Point point;
    u32 head, body, tail;
  };

  SINGE_FN void run() const {
    const Box box = find_box();
    wait_for_previous_kernel();
    (In::stage(box.origin), ...);
    const bool has_row_ends = box.starts_rows || box.columns < 2 * row_length();
    if (has_row_ends && Shape::shares_sectors) prefetch_row_ends(box);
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
    if (kWalk != kEven && has_row_ends) write_row_ends(box);
  }

 private:
  SINGE_FN u32 row_length() const {
    return Shape::dims[kRunRank - 1].extent.divisor * Shape::run_scale;
  }

  SINGE_FN Box find_box() const {
    Box box;
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      const auto& dim = Shape::dims[d];
      u32 turns = dim.period.quotient(block_index());
      const u32 tile = dim.tiles.take(turns), later = dim.tiles.divisor - 1 - tile;
      box.origin.along[d] = Index(tile) * dim.extent.divisor;
      box.extents[d] = later == 0 ? dim.last_extent : dim.extent.divisor;
      if (d == kRunRank - 1) {
        box.columns = smaller(later, 2u) * row_length() + dim.last_extent * Shape::run_scale;
        box.starts_rows = tile == 0;
      }
    }
    return box;
  }

  SINGE_FN const auto* anchor_at(const Box& box, const Row& row) const {
    const auto& anchor = first_of(static_cast<const Out&>(*this)...);
    return anchor.template row_start<kRunRank, kBoxRank>(box.origin, row.point);
  }

  // A row outside the tensor has no columns.
  SINGE_FN Row find_row(const Box& box, u32 number) const {
    Row row = {};
    u32 columns = box.columns, stop = row_length();
#pragma unroll
    for (int d = kRunRank; d < kBoxRank; ++d) {
      row.point.along[d] = d + 1 < kBoxRank ? Shape::dims[d].extent.take(number) : number;
      if (row.point.along[d] >= box.extents[d]) columns = 0;
    }
    if constexpr (kWalk == kShifted) {
      const u32 phase = misalignment<128>(anchor_at(box, row));
      row.head = smaller(-phase & (Shape::handover - 1), columns);
      stop += -(phase + stop) & (Shape::handover - 1);
    }
    const u32 taken = smaller(columns, stop) - row.head;
    row.tail = kWalk == kEven ? 0 : taken % kWidth;
    row.body = taken - row.tail;
    return row;
  }

  // L2 must read a sector before a part of it is written, and it does so sooner if it is asked to.
  SINGE_FN void prefetch_row_ends(const Box& box) const {
#pragma unroll 1
    for (u32 item = thread_index(); item < 2 * Shape::rows; item += kThreads) {
      const Row row = find_row(box, item / 2);
      const u32 first = box.starts_rows ? 0 : row.head, stop = row.head + row.body + row.tail;
      const auto* edge = anchor_at(box, row) + (item % 2 ? stop : first);
      if (first < stop && misalignment<32 / sizeof *edge>(edge) != 0)
        prefetch_to_l2(edge - item % 2);
    }
  }

  // Adjacent threads take the elements that whole packs left over, so that they share a request.
  SINGE_FN void write_row_ends(const Box& box) const {
#pragma unroll 1
    for (u32 item = thread_index(); item < Shape::rows * kWidth; item += kThreads) {
      const Row row = find_row(box, item / kWidth);
      const u32 first = box.starts_rows ? 0 : row.head;
#pragma unroll 1
      for (u32 spare = first + item % kWidth; spare < row.head + row.tail; spare += kWidth) {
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
