#include "plan/seating.h"

#include <bit>

#include "plan/box.h"
#include "plan/crossing.h"
#include "plan/operand.h"

namespace singe {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kRowBytes = 256;  // that a block reads side by side, if it can
// Where another input lies across the leader, so many threads follow the leader's rows, and the
// next ones follow that input. Four were up to 17% slower on an H100.
constexpr int kCrossingLanes = 8;
constexpr int kCrossingRows = 16;  // that make a sector of halves
// Outputs go to more threads until there are this many waves of them, so that the last hardly
// counts.
constexpr int kWaves = 3;

uint64_t lowest_bit(uint64_t mask) { return mask & -mask; }
int64_t ceil_power(int64_t n) { return std::bit_ceil(uint64_t(n)); }

// The widest window that leaves few lanes idle at the end of a short row.
int window_for(int64_t row_length, int widest) {
  int width = std::min(int64_t(widest), ceil_power(row_length));
  while (width > 4 && round_up(row_length, width) * 7 > round_up(row_length, width / 2) * 8)
    width /= 2;
  return width;
}

bool fills_gpu(const Matrix& matrix, Appetite appetite, int64_t resident) {
  return matrix.kept_slots * matrix.reduced_slots >= resident * appetite.loads;
}

// Gives each output as few threads as coalescing and a full GPU need: merging them costs a round.
Seating seat_threads(const Matrix& matrix, Appetite appetite, int threads, int64_t resident) {
  const int64_t useful = ceil_power(divide_up(matrix.reduced_slots, appetite.loads));
  const int64_t needed =
      std::min(useful, ceil_power(divide_up(kWaves * resident, matrix.kept_slots)));
  const int64_t side_by_side = std::max(kRowBytes / matrix.pack_bytes, 1);
  const int64_t line = std::max(kLineBytes / matrix.pack_bytes, 1);

  Seating seating = {.threads = threads};
  if (matrix.crossed && matrix.along_reduced) {
    seating.near = std::min<int64_t>(useful, kCrossingLanes);
    const int64_t abreast = std::min<int64_t>(matrix.kept_slots, kCrossingRows);
    seating.far = std::clamp<int64_t>(needed / seating.near, 1, threads / (seating.near * abreast));
  } else if (matrix.crossed) {
    seating.far =
        std::min(useful, threads / std::min<int64_t>(matrix.slots_per_row, kCrossingLanes));
  } else if (matrix.striped_dim > 0 && !matrix.along_reduced) {
    seating.far = std::min<int64_t>(needed, threads / (kCrossingLanes * kCrossingRows));
  } else if (!matrix.along_reduced) {
    // A small problem needs its threads for the reduced side, and leaves shared lines to L2.
    const int64_t run =
        fills_gpu(matrix, appetite, resident) ? matrix.leading_slots : matrix.slots_per_row;
    const int64_t abreast = divide_up(run, divide_up(run, side_by_side));
    const int64_t coalescing = std::min(useful, matrix.interleaved ? divide_up(line, abreast) : 1);
    seating.far = std::min(std::max(needed, coalescing), threads / abreast);
  } else if (matrix.interleaved && matrix.slots_per_row < line &&
             matrix.reduced_slots > matrix.slots_per_row) {
    seating.near = std::min<int64_t>(ceil_power(matrix.slots_per_row), kWarpSize);
    const int64_t abreast =
        std::min(matrix.kept_slots, std::max<int64_t>(side_by_side / seating.near, 1));
    seating.far = std::clamp<int64_t>(needed / seating.near, 1, threads / (seating.near * abreast));
  } else {
    const int64_t lanes = std::min<int64_t>(std::max(needed, std::min(useful, line)), threads);
    seating.near = std::min<int64_t>(lanes, kWarpSize);
    seating.far = lanes / seating.near;
  }
  seating.kept = std::min(threads / seating.reduced(), matrix.kept_slots);

  const int64_t own_slots = divide_up(matrix.reduced_slots, seating.reduced());
  seating.unroll = std::min<int64_t>(appetite.loads, ceil_power(own_slots));
  // Rounds of equal size waste no lanes, but make more kernels: that pays only for large problems.
  if (own_slots > 0 && own_slots < 4 * appetite.loads &&
      matrix.kept_slots * seating.reduced() >= resident) {
    seating.unroll = divide_up(own_slots, divide_up(own_slots, appetite.loads));
  }
  if (matrix.kept_slots * seating.reduced() >= kWaves * resident) {
    seating.owned =
        std::min(appetite.loads / seating.unroll, kMaxStateBytes / appetite.state_bytes);
  }
  seating.groups = divide_up(matrix.kept_slots, seating.kept * seating.owned);
  seating.rounds = std::max<int64_t>(divide_up(own_slots, seating.unroll), 1);
  return seating;
}

// The fastest dim of a crossing input, or 0 if there is none that wastes sectors.
int crossing_dim(const Problem& problem) {
  const Operand* input = find_crossing(problem, problem.inputs());
  const bool far_apart = input && input->view.strides[0] * size_of(input->dtype) >= kSector;
  return far_apart ? memory_order(problem, *input)[0] : 0;
}

}  // namespace

Matrix::Matrix(const Problem& problem, const Operand& leader, int state_bytes) {
  const Dim& fastest = problem.dims[0];
  along_reduced = fastest.role == Role::kReduced;
  interleaved = problem.rank() > 1 && problem.dims[1].role != fastest.role;
  const int crossing = crossing_dim(problem);
  crossed = crossing > 0 && problem.dims[crossing].role != fastest.role;
  for (const Dim& dim : problem.dims) (dim.role == Role::kReduced ? reduced : kept) *= dim.size;
  row_length = std::max<int64_t>(fastest.size, 1);

  const bool dense = leader.layout == Layout::kStrided && leader.view.strides[0] == 1;
  width = dense ? widest_pack(*problem.program, problem.inputs()) : 1;
  if (!along_reduced) width = std::min(width, kMaxStateBytes / std::max(state_bytes, 8));
  // A window costs about 60 instructions, so narrower aligned packs are better unless they are
  // tiny.
  const int aligned = std::min<uint64_t>(
      width, dense ? lowest_bit(runs_of(problem, leader).starts | row_length) : 1);
  const int window = window_for(row_length, width), size = size_of(leader.dtype);
  width = aligned * size >= 4 || window * size < 4 ? aligned : window;
  pack_bytes = width * largest_element(problem.inputs());
  slots_per_row = divide_up(row_length, width);
  leading_slots = slots_per_row;
  for (int d = 1; d < problem.rank() && problem.dims[d].role == fastest.role; ++d) {
    leading_slots *= problem.dims[d].size;
  }
  rows = (along_reduced ? reduced : kept) / row_length;
  int64_t slots = rows * slots_per_row;
  // The idle slots of a last stripe must not outgrow a narrow index.
  if (crossing > 0 && !crossed && slots > 0 && slots < 1 << 30) {
    striped_dim = crossing;
    interleaved = false;
    const int64_t stripe = divide_up(slots_per_row, divide_up(slots_per_row, kCrossingLanes));
    slots = rows * round_up(slots_per_row, stripe);
    slots_per_row = stripe;
  }
  kept_slots = along_reduced ? kept : slots;
  reduced_slots = along_reduced ? slots : reduced;
}

// Blocks that meet through memory add microseconds at the very end, so larger blocks come first.
Seating choose_seating(const Matrix& matrix, Appetite appetite, int64_t resident) {
  Seating seating = seat_threads(matrix, appetite, 256, resident);
  while (fills_gpu(matrix, appetite, resident) && seating.threads < kMaxThreads &&
         seating.groups * seating.threads * 10 < resident * 7) {
    seating = seat_threads(matrix, appetite, 2 * seating.threads, resident);
  }
  return seating;
}

int64_t choose_splits(const Seating& seating, int64_t resident) {
  // Meeting other blocks takes about as long as two rounds of loads.
  if (seating.rounds <= 3) return 1;
  const int64_t blocks = resident / seating.threads;
  int64_t splits = blocks / seating.groups;
  const bool leaves_idle = splits > 0 && splits * seating.groups * 10 < blocks * 8;
  if (leaves_idle && (splits == 1 || seating.rounds >= 16 * splits))
    splits = 2 * blocks / seating.groups;
  return std::clamp<int64_t>(splits, 1, std::min<int64_t>(seating.rounds, kMaxSplits));
}

}  // namespace singe
