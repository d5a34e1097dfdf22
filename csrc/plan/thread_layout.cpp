#include "plan/thread_layout.h"

#include <bit>

#include "plan/box.h"
#include "plan/operand.h"
#include "plan/transposed.h"

namespace singe {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kOwnedStateBytes = 64;  // of all the slots that a thread owns
constexpr int kRowBytes = 256;        // that a block reads side by side, if it can
constexpr int kShortestRowBytes = 64;
// On an H100, blocks of 512 took up to 20% longer for problems of fewer rounds than this.
constexpr int kRoundsOfLargeBlocks = 4;
// Where another input lies across the leader, so many threads follow the leader's rows, and the
// next ones follow that input. Four were up to 17% slower on an H100.
constexpr int kTransposedLanes = 8;
constexpr int kTransposedRows = 16;  // that make a sector of halves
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

// The elements of a pack, of which the leader has `aligned` at an aligned address. These rules were
// measured on an H100, with one input.
int choose_width(const Matrix& matrix, int widest, int aligned, int size, bool is_alone,
                 bool merges_count) {
  // Narrow packs leave a thread fewer states to merge. A small arg-reduction took up to 25% less.
  const bool narrows = is_alone && merges_count && !matrix.along_reduced;
  if (aligned * size >= 4) return narrows ? std::max(4 / size, 1) : aligned;
  // A window costs about 60 instructions and many registers. Halves took up to 45% less time one
  // by one, where the problem is small or a window would hold few of them.
  const bool holds_few = matrix.row_length < 4 || (!matrix.along_reduced && widest < 8);
  if (is_alone && size == 2 && (matrix.is_small || holds_few)) return aligned;
  const int window = window_for(matrix.row_length, widest);
  return window * size < 4 ? aligned : window;
}

bool fills_gpu(const Matrix& matrix, ThreadBudget budget, int64_t resident, int rounds = 1) {
  return matrix.kept_slots * matrix.reduced_slots >= resident * budget.loads * rounds;
}

// Gives each output as few threads as coalescing and a full GPU need: merging them costs a round.
ThreadLayout lay_out_threads(const Matrix& matrix, ThreadBudget budget, int threads, int row_bytes,
                             int64_t resident) {
  const int64_t useful = ceil_power(divide_up(matrix.reduced_slots, budget.loads));
  const int64_t needed =
      std::min(useful, ceil_power(divide_up(kWaves * resident, matrix.kept_slots)));
  const int64_t side_by_side =
      std::clamp(row_bytes / matrix.pack_bytes, 1, matrix.is_small ? kWarpSize : threads);
  const int64_t line = std::max(kLineBytes / matrix.pack_bytes, 1);

  ThreadLayout layout = {.threads = threads};
  if (matrix.transposed_across && matrix.along_reduced) {
    layout.near = std::min<int64_t>(useful, kTransposedLanes);
    const int64_t abreast = std::min<int64_t>(matrix.kept_slots, kTransposedRows);
    layout.far = std::clamp<int64_t>(needed / layout.near, 1, threads / (layout.near * abreast));
  } else if (matrix.transposed_across) {
    layout.far =
        std::min(useful, threads / std::min<int64_t>(matrix.slots_per_row, kTransposedLanes));
  } else if (matrix.striped_dim > 0 && !matrix.along_reduced) {
    layout.far = std::min<int64_t>(needed, threads / (kTransposedLanes * kTransposedRows));
  } else if (!matrix.along_reduced) {
    // A small problem needs its threads for the reduced side, and leaves shared lines to L2.
    const int64_t run =
        fills_gpu(matrix, budget, resident) ? matrix.leading_slots : matrix.slots_per_row;
    const int64_t abreast = divide_up(run, divide_up(run, side_by_side));
    const int64_t coalescing = std::min(useful, matrix.interleaved ? divide_up(line, abreast) : 1);
    layout.far = std::min(std::max(needed, coalescing), threads / abreast);
  } else if (matrix.interleaved && matrix.slots_per_row < line &&
             matrix.reduced_slots > matrix.slots_per_row) {
    layout.near = std::min<int64_t>(ceil_power(matrix.slots_per_row), kWarpSize);
    const int64_t abreast =
        std::min(matrix.kept_slots, std::max<int64_t>(side_by_side / layout.near, 1));
    layout.far = std::clamp<int64_t>(needed / layout.near, 1, threads / (layout.near * abreast));
  } else {
    const int64_t lanes = std::min<int64_t>(std::max(needed, std::min(useful, line)), threads);
    layout.near = std::min<int64_t>(lanes, kWarpSize);
    layout.far = lanes / layout.near;
  }
  layout.kept = std::min(threads / layout.reduced(), matrix.kept_slots);

  const int64_t own_slots = divide_up(matrix.reduced_slots, layout.reduced());
  layout.unroll = std::min<int64_t>(budget.loads, ceil_power(own_slots));
  // Rounds of equal size waste no lanes, but make more kernels: that pays only for large problems.
  if (own_slots > 0 && own_slots < 4 * budget.loads &&
      matrix.kept_slots * layout.reduced() >= resident) {
    layout.unroll = divide_up(own_slots, divide_up(own_slots, budget.loads));
  }
  if (matrix.kept_slots * layout.reduced() >= kWaves * resident) {
    layout.owned =
        std::clamp(kOwnedStateBytes / budget.state_bytes, 1, budget.loads / layout.unroll);
  }
  layout.groups = divide_up(matrix.kept_slots, layout.kept * layout.owned);
  layout.rounds = std::max<int64_t>(divide_up(own_slots, layout.unroll), 1);
  return layout;
}

// The fastest dim of a transposed input, or 0 if there is none that wastes sectors.
int transposed_dim(const Problem& problem) {
  const Operand* input = find_transposed(problem, problem.inputs());
  const bool far_apart = input && input->view.strides[0] * size_of(input->dtype) >= kSector;
  return far_apart ? memory_order(problem, *input)[0] : 0;
}

}  // namespace

Matrix::Matrix(const Problem& problem, const Operand& leader, int widest, int state_bytes,
               int64_t resident) {
  const Dim& fastest = problem.dims[0];
  along_reduced = fastest.role == Role::kReduced;
  interleaved = problem.rank() > 1 && problem.dims[1].role != fastest.role;
  const int transposed = transposed_dim(problem);
  transposed_across = transposed > 0 && problem.dims[transposed].role != fastest.role;
  for (const Dim& dim : problem.dims) (dim.role == Role::kReduced ? reduced : kept) *= dim.size;
  row_length = std::max<int64_t>(fastest.size, 1);

  const bool dense = leader.has_order() && leader.view.strides[0] == 1;
  const int size = size_of(leader.dtype);
  is_small = kept * reduced * size < resident * kBytesInFlight;
  if (!dense) widest = 1;
  int aligned = std::min<uint64_t>(
      widest, dense ? lowest_bit(runs_of(problem, leader).starts | row_length) : 1);
  // A small reduction of everything has whole packs or counts as odd, so that two kernels serve all
  // sizes.
  if (kept == 1 && reduced < resident * widest && aligned < widest) aligned = 1;
  const bool is_alone = leader.layout == Layout::kStrided &&
                        std::ranges::count_if(problem.inputs(), &Operand::moves_packs) == 1;
  // Beyond half of what is small, the loads count for more than the merges.
  const bool merges_count =
      state_bytes > 4 && 2 * kept * reduced * size < resident * kBytesInFlight;
  width = choose_width(*this, widest, aligned, size, is_alone, merges_count);
  pack_bytes = width * largest_element(problem.inputs());
  slots_per_row = divide_up(row_length, width);
  leading_slots = slots_per_row;
  for (int d = 1; d < problem.rank() && problem.dims[d].role == fastest.role; ++d) {
    leading_slots *= problem.dims[d].size;
  }
  rows = (along_reduced ? reduced : kept) / row_length;
  int64_t slots = rows * slots_per_row;
  // The idle slots of a last stripe must not outgrow a narrow index.
  if (transposed > 0 && !transposed_across && slots > 0 && slots < 1 << 30) {
    striped_dim = transposed;
    interleaved = false;
    const int64_t stripe = divide_up(slots_per_row, divide_up(slots_per_row, kTransposedLanes));
    slots = rows * round_up(slots_per_row, stripe);
    slots_per_row = stripe;
  }
  kept_slots = along_reduced ? kept : slots;
  reduced_slots = along_reduced ? slots : reduced;
}

// Blocks that meet through memory add microseconds at the very end. A large problem has fewer and
// larger blocks for that reason. A smaller one takes shorter rows, or else larger blocks, only if
// it then needs no split.
ThreadLayout choose_thread_layout(const Matrix& matrix, ThreadBudget budget, int64_t resident) {
  ThreadLayout layout = lay_out_threads(matrix, budget, 256, kRowBytes, resident);
  const auto leaves_idle = [&] { return layout.groups * layout.threads * 10 < resident * 7; };
  const auto is_whole = [&](const ThreadLayout& one) { return choose_splits(one, resident) == 1; };
  if (!leaves_idle()) return layout;
  const ThreadLayout larger = lay_out_threads(matrix, budget, kMaxThreads, kRowBytes, resident);
  if (fills_gpu(matrix, budget, resident, kRoundsOfLargeBlocks)) return larger;
  for (int bytes = kRowBytes / 2; bytes >= kShortestRowBytes && leaves_idle(); bytes /= 2) {
    const ThreadLayout shorter = lay_out_threads(matrix, budget, layout.threads, bytes, resident);
    if (shorter.rounds < layout.rounds && is_whole(shorter)) layout = shorter;
  }
  return !is_whole(layout) && is_whole(larger) && fills_gpu(matrix, budget, resident) ? larger
                                                                                      : layout;
}

int64_t choose_splits(const ThreadLayout& layout, int64_t resident) {
  // Meeting other blocks takes about as long as two rounds of loads.
  if (layout.rounds <= 3) return 1;
  const int64_t blocks = resident / layout.threads;
  int64_t splits = blocks / layout.groups;
  const bool leaves_idle = splits > 0 && splits * layout.groups * 10 < blocks * 8;
  if (leaves_idle && (splits == 1 || layout.rounds >= 16 * splits))
    splits = 2 * blocks / layout.groups;
  return std::clamp<int64_t>(splits, 1, std::min<int64_t>(layout.rounds, kMaxSplits));
}

}  // namespace singe
