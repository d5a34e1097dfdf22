// Products of weight matrices with up to 16 vectors, at the speed that the weights are read.
//
// A block takes a tile of 16 rows at a time, and its warps share out the columns. Their sums meet
// in shared memory, where an epilogue finishes each element. With `kPaired`, a tile is 8 rows of
// each of two matrices, and the epilogue gets both products, as a gated MLP needs.
//
// With `Routed` weights, each matrix is a stack of experts. A list in device memory names some of
// them, and each entry of the list gets blocks and results of its own.
//
// The weights must not be the result of a kernel that may still be running.
#pragma once

#include "mma.cuh"
#include "row.cuh"

namespace singe {

template <class T>
struct alignas(8) Weights {
  const T* data;
  const T* bias;  // may be null
  Index stride, row_stride, bias_stride;
  Index rows, first_tile, first_output;
};

// Vectors that are read where they lie.
template <class T, bool kAligned>
struct alignas(8) GlobalVectors {
  static constexpr bool kShared = false;

  const T* data;
  Index stride, vector_stride;

  SINGE_FN void prepare() const {}
  SINGE_FN Fragment<T> read(u32 vector, Index column, u32 ahead, i32 count) const {
    const Index step = kAligned ? 1 : stride;
    const T* first = data + Index(vector * vector_stride + column * step);
    return load_fragment<kAligned>(first + ahead * step, step, count);
  }
};

// The output of a prologue.
template <class Element>
struct alignas(8) SharedOutput {
  using T = Element;
  template <int kLanes>
  struct Result : Lanes<T, kLanes> {};

  u32 first_byte, pitch;

  SINGE_FN u32 offset_of(Cell cell) const {
    return first_byte + cell.other * pitch + cell.packed * sizeof(T);
  }

  template <int kLanes>
  SINGE_FN void write(Cell cell, const Result<kLanes>& result) const {
    write_shared(offset_of(cell), Pack<T, kLanes>::of(result).words);
  }
};

// Vectors that each block computes for itself, by a program that `Prologue` runs along their rows.
template <class T, class Prologue>
struct SharedVectors : Prologue {
  static constexpr bool kShared = true;

  SINGE_FN void prepare() const {
    Prologue::run_in_block();
    sync_block();
  }
  SINGE_FN Fragment<T> read(u32 vector, Index column, u32 ahead, i32 count) const {
    const u32 offset = this->offset_of({column, vector}) + ahead * sizeof(T);
    Lanes<Words<16>, sizeof(Fragment<T>) / 16> parts = {};
#pragma unroll
    for (u32 p = 0; p < sizeof parts / 16; ++p) {
      if (count > 0) parts.lane[p] = load_shared<16>(offset + 16 * p);
    }
    return bit_cast<Fragment<T>>(parts);
  }
};

struct alignas(8) MatvecShape {
  Index columns, tiles;
  u32 vectors, blocks;
  u32 first_partial;  // its offset in shared memory
};

// What a block works on.
struct Assignment {
  Index first_tile;
  i64 expert;  // negative for none
  u32 first_vector, first_result;
};

struct Dense {
  static constexpr bool kRouted = false;

  SINGE_FN Assignment assignment(const MatvecShape&) const { return {block_index(), 0, 0, 0}; }
  SINGE_FN i64 weights_offset(i64, int) const { return 0; }
  SINGE_FN i64 bias_offset(i64, int) const { return 0; }
};

struct alignas(8) Routed {
  static constexpr bool kRouted = true;

  const i64* experts;
  i64 experts_stride, expert_count, weight_strides[2], bias_strides[2];
  u32 vectors_step;  // from one entry to the next

  SINGE_FN Assignment assignment(const MatvecShape& shape) const {
    const u32 entry = block_index() / shape.blocks;
    i64 expert = load(experts + entry * experts_stride);
    if (expert >= expert_count) {
      fail_assertion("singe::matvec: expert < the number of experts");
      expert = -1;
    }
    return {block_index() % shape.blocks, expert, entry * vectors_step, entry * shape.vectors};
  }
  SINGE_FN i64 weights_offset(i64 expert, int half) const { return expert * weight_strides[half]; }
  SINGE_FN i64 bias_offset(i64 expert, int half) const { return expert * bias_strides[half]; }
};

// There are at most `kVectors`. A warp reads `kUnroll` fragments of each of its rows in a round.
template <class Epilogue, class T, bool kPaired, bool kAligned, bool kWholeRounds, int kVectors,
          int kUnroll, class Operands, class Out, class Vectors, class Routing = Dense>
struct Matvec;

template <class Epilogue, class T, bool kPaired, bool kAligned, bool kWholeRounds, int kVectors,
          int kUnroll, class... In, class Out, class Vectors, class Routing>
struct Matvec<Epilogue, T, kPaired, kAligned, kWholeRounds, kVectors, kUnroll, List<In...>, Out,
              Vectors, Routing>
    : MatvecShape, In..., Out, Routing {
  static constexpr u32 kWarps = kThreads / kWarpSize;
  static constexpr u32 kStep = kQuadSize * kFragmentWidth;  // the columns of a warp's one load
  static constexpr u32 kRound = kWarps * kUnroll * kStep;
  static constexpr int kVectorGroups = (kVectors + 7) / 8;
  static constexpr u32 kOutputsPerTile = kPaired ? 8 : 16;

  Weights<T> matrices[3];
  Vectors source;

  struct Round {
    Fragment<T> upper[kUnroll], lower[kUnroll];
    Fragment<T> vectors[kUnroll][kVectorGroups];
  };

  // Where a lane's loads of a round start.
  struct Rows {
    const T* start[2];
    Index stride[2], first_column;
  };

  // What a thread needs to finish its element of a tile.
  struct Finisher : In::Fetched... {
    Cell cell;
    bool exists;
    T biases[2];
  };

  SINGE_FN void run() const {
    Round round;
    // Memory then stays busy between two kernels, which saves a tenth of a 1B model's step.
    release_next_kernel();
    if constexpr (Routing::kRouted) wait_for_previous_kernel();
    const Assignment own = Routing::assignment(*this);
    if (own.expert < 0) return;
    Index tile = own.first_tile;
    load_weights(rows_of(own, tile, 0), round);
    if constexpr (!Routing::kRouted) wait_for_previous_kernel();
    if constexpr (!Vectors::kShared) load_vectors(own, 0, round);
    source.prepare();

#pragma unroll 1
    for (u32 buffer = 0; tile < tiles; tile += blocks, buffer ^= 1) {
      const Finisher finisher = find_finisher(own, tile);
      f32 sums[kVectorGroups][4] = {};
#pragma unroll 1
      for (Index first = 0; first < columns; first += kRound) {
        // The next tile's first round is in flight while this one is finished.
        const bool is_last = first + kRound >= columns;
        const Rows next =
            rows_of(own, is_last ? tile + blocks : tile, is_last ? 0 : first + kRound);
        if constexpr (Vectors::kShared) load_vectors(own, first, round);
        multiply(round, sums);
        if (is_last && tile + blocks >= tiles) break;
        load_weights(next, round);
        if constexpr (!Vectors::kShared) load_vectors(own, next.first_column, round);
      }
      share(sums, buffer);
      sync_block();
      if (finisher.exists) finish(own, finisher, buffer);
    }
  }

 private:
  SINGE_FN const Weights<T>& matrix_of(Index tile, int half) const {
    return matrices[kPaired ? half
                            : (tile >= matrices[1].first_tile) + (tile >= matrices[2].first_tile)];
  }

  // Of the upper or the lower half of a tile.
  SINGE_FN Index row_of(Index tile, int half, u32 row_in_half) const {
    return (tile - matrix_of(tile, half).first_tile) * kOutputsPerTile + (kPaired ? 0 : 8 * half) +
           row_in_half;
  }

  static SINGE_FN Index column_of(Index first) {
    return first + thread_index() / kWarpSize * kUnroll * kStep + lane_in_quad() * kFragmentWidth;
  }

  // How many columns there are from a lane's load `u` on.
  SINGE_FN i32 columns_left(Index first, int u) const {
    return kWholeRounds ? kFragmentWidth : i32(columns - column_of(first)) - u * kStep;
  }

  // A row past the end is the last one again, and nothing uses its sum. The addresses are worked
  // out here, while the last round is still on its way, since no load is in flight once that has
  // come.
  SINGE_FN Rows rows_of(const Assignment& own, Index tile, Index first_column) const {
    Rows rows = {{}, {}, first_column};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Weights<T>& matrix = matrix_of(tile, half);
      const Index row = smaller(row_of(tile, half, quad_index()), matrix.rows - 1);
      rows.stride[half] = kAligned ? 1 : matrix.stride;
      rows.start[half] = computed_here(
          matrix.data + Routing::weights_offset(own.expert, kPaired * half) +
          Index(row * matrix.row_stride + column_of(first_column) * rows.stride[half]));
    }
    return rows;
  }

  SINGE_FN void load_weights(const Rows& rows, Round& round) const {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        (half ? round.lower : round.upper)[u] = load_fragment<kAligned, Caching::kConstant>(
            rows.start[half] + u * kStep * rows.stride[half], rows.stride[half],
            columns_left(rows.first_column, u));
      }
    }
  }

  // A vector past the end is the last one again.
  SINGE_FN void load_vectors(const Assignment& own, Index first, Round& round) const {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
#pragma unroll
      for (int group = 0; group < kVectorGroups; ++group) {
        const u32 vector = own.first_vector + smaller(8 * group + quad_index(), vectors - 1);
        round.vectors[u][group] =
            source.read(vector, column_of(first), u * kStep, columns_left(first, u));
      }
    }
  }

  static SINGE_FN void multiply(const Round& round, f32 (&sums)[kVectorGroups][4]) {
#pragma unroll
    for (int step = 0; step < 2 * kUnroll; ++step) {
      const int u = step / 2, half = step % 2;
#pragma unroll
      for (int group = 0; group < kVectorGroups; ++group) {
        multiply_add<(kVectors < 8 ? kVectors : 8)>(sums[group], half_of(round.upper[u], half),
                                                    half_of(round.lower[u], half),
                                                    half_of(round.vectors[u][group], half));
      }
    }
  }

  // There are two buffers, so that one barrier a tile is enough.
  SINGE_FN u32 partial_offset(u32 buffer, u32 warp, u32 vector, u32 row) const {
    return first_partial +
           (((buffer * kWarps + warp) * kVectors + vector) * 16 + row) * sizeof(f32);
  }

  SINGE_FN void share(const f32 (&sums)[kVectorGroups][4], u32 buffer) const {
#pragma unroll
    for (int group = 0; group < kVectorGroups; ++group) {
#pragma unroll
      for (int s = 0; s < 4; ++s) {
        const u32 vector = 8 * group + 2 * lane_in_quad() + s % 2, row = quad_index() + s / 2 * 8;
        if (vector < kVectors)
          write_shared(partial_offset(buffer, thread_index() / kWarpSize, vector, row),
                       sums[group][s]);
      }
    }
  }

  // It starts its loads, which then wait behind the tile's products.
  SINGE_FN Finisher find_finisher(const Assignment& own, Index tile) const {
    const Weights<T>& matrix = matrix_of(tile, 0);
    const Index row = row_of(tile, 0, thread_index() % kOutputsPerTile);
    Finisher finisher = {};
    finisher.cell = {matrix.first_output + row, thread_index() / kOutputsPerTile};
    finisher.exists = row < matrix.rows && finisher.cell.other < vectors;
    if (!finisher.exists) return finisher;
    (In::template fetch<false>(finisher.cell, 1, finisher), ...);
#pragma unroll
    for (int half = 0; half < 1 + kPaired; ++half) {
      const Weights<T>& biased = matrix_of(tile, half);
      const i64 first = Routing::bias_offset(own.expert, half);
      if (biased.bias) finisher.biases[half] = load(biased.bias + first + row * biased.bias_stride);
    }
    return finisher;
  }

  SINGE_FN void finish(const Assignment& own, const Finisher& finisher, u32 buffer) const {
    f32 products[1 + kPaired];
#pragma unroll
    for (int half = 0; half < 1 + kPaired; ++half) {
      const u32 row = thread_index() % kOutputsPerTile + 8 * half;
      Lanes<f32, kWarps> partials;
#pragma unroll
      for (u32 warp = 0; warp < kWarps; ++warp)
        partials.lane[warp] =
            read_shared<f32>(partial_offset(buffer, warp, finisher.cell.other, row));
      products[half] =
          combine_tree<Sum<f32>, 0, kWarps>(partials) + convert<f32>(finisher.biases[half]);
    }
    typename Out::template Result<1> result;
    if constexpr (kPaired) {
      Epilogue::run(products[0], products[1], In::resolve(finisher)[0]..., result.lane[0]);
    } else {
      Epilogue::run(products[0], In::resolve(finisher)[0]..., result.lane[0]);
    }
    Out::write(Cell{finisher.cell.packed, own.first_result + finisher.cell.other}, result);
  }
};

}  // namespace singe
