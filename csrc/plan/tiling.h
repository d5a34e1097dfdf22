// A problem cut into tiles, and where the inputs of a tile lie in shared memory.
#pragma once

#include "plan/box.h"

namespace singe {

inline constexpr int kBankRow = 128;  // the bytes of all banks of shared memory side by side

// The same problem, with a padded or concatenated input as the strided one that lies most like it.
Problem as_strided(Problem problem);

// A problem with its dims in the three groups of kernels/tile.cuh.
struct Tiling {
  Problem problem;
  Dims box;
  int run_rank = 1, box_rank = 1;
  int64_t run_scale = 1, rows = 1;
  int64_t halo = 0;  // steps of the row's slowest dim that are staged past the box

  Tiling(const Problem& whole, int64_t volume) : problem(whole) {
    const Dims extents = choose_box(as_strided(whole), volume);
    while (run_rank < whole.rank() && run_continues(extents, run_rank)) {
      run_scale *= extents[run_rank++ - 1];
    }
    const auto group = [&](int dim) { return dim < run_rank ? 0 : extents[dim] > 1 ? 1 : 2; };
    const Order order = order_by(whole.rank(), group);
    reorder(problem, order);
    for (const int dim : order) box.push_back(extents[dim]);
    for (box_rank = run_rank; box_rank < box.size() && box[box_rank] > 1;) rows *= box[box_rank++];
  }

  int64_t row_length() const { return run_scale * box[run_rank - 1]; }
  int64_t staged(int dim) const { return box[dim] + (dim == run_rank - 1 ? halo : 0); }
  int64_t tiles(int dim) const { return divide_up(problem.dims[dim].size, box[dim]); }
  int64_t last_extent(int dim) const {
    return problem.dims[dim].size - (tiles(dim) - 1) * box[dim];
  }

  // The bitwise or of the addresses, in elements, at which rows of `output` start.
  uint64_t row_starts(const Operand& output) const {
    uint64_t mask = output.view.address / size_of(output.dtype);
    if (tiles(run_rank - 1) > 1) mask |= row_length();
    for (int dim = run_rank; dim < problem.rank(); ++dim) mask |= output.view.strides[dim];
    return mask;
  }

 private:
  bool run_continues(const Dims& extents, int dim) const {
    const int64_t size = problem.dims[dim - 1].size;
    return extents[dim - 1] == size && extents[dim] > 1 &&
           std::ranges::all_of(problem.outputs(), [&](const Operand& output) {
             return output.view.strides[dim] == output.view.strides[dim - 1] * size;
           });
  }
};

// Where a strided input's part of a tile lies in shared memory.
struct Staging {
  Dims shared_strides;                          // in bytes, for each dim
  Dims run_counts, global_pitch, shared_pitch;  // of the dims that number its runs
  int64_t run_bytes, granules_per_run, bytes;

  Staging(const Tiling& tiling, const Operand& input) : shared_strides(tiling.problem.rank(), 0) {
    const int size = size_of(input.dtype);
    uint64_t starts = input.view.address;
    Order outer;
    run_bytes = size;
    for (const int dim : memory_order(tiling.problem, input)) {
      const int64_t extent = tiling.staged(dim), stride = input.view.strides[dim] * size;
      const bool in_run = outer.empty() && stride <= run_bytes + kGranule;
      if (tiling.tiles(dim) > 1) starts |= stride * tiling.box[dim];
      if (extent > 1 && !in_run) starts |= stride, outer.push_back(dim);
      if (extent > 1 && in_run) run_bytes += (extent - 1) * (shared_strides[dim] = stride);
    }
    // Runs that may start inside a granule need room for one more, and must not share any.
    const int64_t slack = starts % kGranule == 0 ? 0 : kGranule - 1;
    granules_per_run = divide_up(run_bytes + slack, kGranule);
    bytes = run_bytes + slack;
    for (const int dim : outer) {
      const int64_t stride = input.view.strides[dim];
      const int64_t pitch = bytes + (uint64_t(stride * size - bytes) % kGranule);
      global_pitch.push_back(stride);
      shared_pitch.push_back(shared_strides[dim] = pitch);
      run_counts.push_back(tiling.staged(dim));
      bytes = pitch * tiling.staged(dim);
    }
    bytes = round_up(bytes + slack, kBankRow);
    if (run_counts.empty()) run_counts = Dims(1, 1), global_pitch = shared_pitch = Dims(1, 0);
  }
};

}  // namespace singe
