#include <bit>

#include "plan/operand.h"
#include "plan/planner.h"
#include "plan/reuse.h"
#include "plan/strategies.h"
#include "plan/transposed.h"
#include "program/device_code.h"

namespace singe {
namespace {

constexpr int kMaxLanes = 32;       // the elements that each of the most threads can hold
constexpr int kGatheredLanes = 24;  // the same, if each is loaded by itself
constexpr int kMaxThreads = 1024;
constexpr int64_t kLongestRowOfBlock = kMaxLanes * kMaxThreads;

// Blocks of a cluster take turns on a multiprocessor, so that one loads while another computes.
constexpr int kClusterThreads = 256;
constexpr int64_t kShortestRowOfCluster = 16384 + 1;
// With one input, a thread can hold this many and three blocks still fit on a multiprocessor. That
// took 17% less time for the softmax of a vocabulary on an H200.
constexpr int kClusterLanes = 64, kClusterResidentThreads = 768;
// With the most threads on a multiprocessor, each has 64 registers, which these would all but fill.
constexpr int kSpillingBytes = 224;

// A thread that sums columns holds two rows and the sums, which takes about 128 registers.
constexpr int kSummingLanes = 16;
constexpr int kSummingThreads = 512;  // on a multiprocessor
static_assert(kSummingLanes * kSummingThreads == kLongestSummedRow);

// A block writes a whole line of neighbouring rows if this many threads can hold them, and else
// half a line: a larger block leaves memory idle while it computes. One sector was 10 to 15%
// slower.
constexpr int kSideBySideThreads = 256;
// A smaller problem lives in L2, and waits for more launches longer than for scattered elements.
constexpr int64_t kSmallestInPasses = 1 << 21;

constexpr int64_t kLongestRoundedRow = 8192;

int threads_for(int64_t slots, int slots_each, int most = kMaxThreads) {
  return std::min<uint64_t>(std::bit_ceil(uint64_t(divide_up(slots, slots_each))), most);
}

int row_rank(const Problem& problem) {
  return std::ranges::count(problem.dims, Role::kRow, &Dim::role);
}

bool is_summed(const Operand& output) { return output.layout == Layout::kSummed; }

bool varies_along_row(const Problem& problem, const Operand& operand) {
  if (problem.row_length() == 1) return true;  // which then takes the kernel of other short rows
  for (int dim = 0; dim < problem.rank(); ++dim) {
    if (problem.dims[dim].role == Role::kRow && operand.view.strides[dim] != 0) return true;
  }
  return false;
}

// With more, a thread has fewer registers to spare.
bool has_one_varying_input(const Problem& problem) {
  const auto varies = [&](const Operand& input) {
    return input.moves_packs() && varies_along_row(problem, input);
  };
  return std::ranges::count_if(problem.inputs(), varies) == 1;
}

// An output that stands still along the row takes one value of each.
bool fills_rows(const Problem& problem, const Operand& output) {
  return !is_summed(output) && varies_along_row(problem, output);
}

// The widest pack along the first dim that is whole, and aligned in every output.
int aligned_width(const Problem& problem, int width) {
  while (problem.dims[0].size % width != 0) width /= 2;
  for (const Operand& output : problem.outputs()) {
    if (!fills_rows(problem, output)) continue;
    while (width > 1 && !runs_of(problem, output).aligned(width)) width /= 2;
  }
  return width;
}

bool fits_l2(const Problem& problem, const Target& target) {
  return problem.elements() * 2 * largest_element(problem.operands) <= target.l2_bytes;
}

// Rows that are no whole packs, such as those of attention, change their length from call to call.
// While L2 holds them, a few kernels with some idle lanes cost less than one for each length.
bool takes_rounded_shape(const Problem& problem, const Target& target) {
  return problem.row_length() <= kLongestRoundedRow && fits_l2(problem, target);
}

// The shared memory of kernels/row_group.cuh, for so many rows side by side.
int cell_bytes(const Program& program, int rows) {
  return program.reductions.size() * rows * kWarpSize * row_cell_bytes(program);
}

// Each block has the cells of all the others, and a barrier for each reduction.
int cluster_cell_bytes(const Program& program, int threads) {
  return program.reductions.size() * (threads / kWarpSize + 1) * row_cell_bytes(program);
}

int most_cluster_blocks(const Program& program, const Target& target) {
  const int blocks = target.cluster_blocks();
  return cluster_cell_bytes(program, blocks * kMaxThreads) <= kMaxSharedBytes ? blocks : 1;
}

// Whether every operand walks a row as one dim. If not, as in a group norm, a cluster spends so
// long on addresses that it took 1.5 times as long as a pass for each reduction on an H200.
bool is_flat(const Problem& problem) {
  return std::ranges::all_of(problem.operands, [&](const Operand& operand) {
    const Dims& strides = operand.view.strides;
    for (int dim = 1; operand.moves_packs() && dim < problem.rank(); ++dim) {
      if (problem.dims[dim].role != Role::kRow) break;
      if (strides[dim] != strides[dim - 1] * problem.dims[dim - 1].size) return false;
    }
    return true;
  });
}

// How many neighbouring rows a block takes together. If the outputs are not `written` across rows,
// more than a pack's worth would leave a warp too little of each row to write.
int rows_side_by_side(const Problem& problem, const Operand& transposed, bool written, bool sums,
                      const Target& target) {
  const int64_t length = problem.row_length();
  const int64_t share = std::min(sums ? kLongestSummedRow : kLongestRowOfBlock,
                                 problem.elements() / target.multiprocessors);
  const int64_t wanted = written ? std::clamp(kSideBySideThreads * kMaxLanes / length,
                                              rows_within(kLineBytes / 2, transposed),
                                              rows_within(kLineBytes, transposed))
                                 : rows_within(kPackBytes, transposed);
  int rows = std::bit_floor(uint64_t(wanted));
  while (rows > 1 && (rows * length > share ||
                      (1 + sums) * cell_bytes(*problem.program, rows) > kMaxSharedBytes))
    rows /= 2;
  return rows;
}

// On an H200, two packs a thread were 2% faster than four for rms_norm. Four were 6 to 24% faster
// with a second reduction or a narrower output, which leave less time for arithmetic. One was 3 to
// 6% slower on an H100. Packs that are not whole need the registers for their addresses.
int packs_of_thread(const Problem& problem, int width, int widest) {
  const bool is_light = problem.program->reductions.size() == 1 &&
                        width * size_of(problem.outputs()[0].dtype) >= kPackBytes;
  return is_light || width < widest ? 2 : 4;
}

// The `kRowInvariant` of kernels/row.cuh.
int row_invariant_inputs(const Problem& problem) {
  int bits = 0;
  for (int slot = 0; slot < std::min<int>(problem.inputs().size(), 31); ++slot) {
    const Operand& input = problem.operands[slot];
    if (input.moves_packs() && !varies_along_row(problem, input)) bits |= 1 << slot;
  }
  return bits;
}

// Rows go by in a transposed operand's order, or else the output's. The row itself stays first.
// The dims that a sum keeps come next, so that all the rows of a group belong to one result.
void order_rows(Problem& problem, const Operand* transposed, const Operand* summed) {
  View order = (transposed ? *transposed : problem.outputs()[0]).view;
  for (int dim = 0; summed && dim < problem.rank(); ++dim) {
    const int64_t kept = summed->view.strides[dim];
    order.strides[dim] = kept ? kept : order.strides[dim] + problem.elements();
  }
  std::fill_n(order.strides.begin(), row_rank(problem), 1);
  simplify(problem, order);
}

// How a problem is cut into packs. They follow the outputs, so that stores are whole.
struct Packing {
  bool sums, has_transposed;
  bool across;       // a pack has one element of each of its rows
  int side_by_side;  // the neighbouring rows that a block takes together
  int width = 1, widest = 1;
  bool is_small = false, is_rounded = false;

  int rows_of_pack() const { return across ? width : 1; }
  int64_t slots(const Problem& problem) const {
    return problem.row_length() * rows_of_pack() / width;
  }
};

// A small problem has only two widths, and a rounded one three, so that a growing row compiles few
// kernels.
void choose_width(Packing& packing, const Problem& problem, const Target& target) {
  const int widest = packing.widest =
      widest_pack(*problem.program, problem.operands, problem.dims[0].size);
  int& width = packing.width;
  width = aligned_width(problem, packing.across ? std::min(widest, packing.side_by_side) : widest);
  packing.is_small =
      !packing.sums && problem.elements() < int64_t(target.multiprocessors) * kMaxThreads * widest;
  if (width == widest) return;
  packing.is_rounded = !packing.sums && !packing.has_transposed && !packing.across &&
                       takes_rounded_shape(problem, target);
  width = packing.is_small ? 1 : packing.is_rounded ? std::min(width, 2) : width;
}

// Whether each thread of a cluster can hold `kClusterLanes` elements, and needs to.
bool suits_longer_shares(const Problem& problem, const Packing& packing, int most_blocks) {
  return problem.row_length() > kLongestRowOfBlock && most_blocks > 1 && !packing.is_small &&
         packing.width == packing.widest && has_one_varying_input(problem) &&
         largest_element(problem.operands) <= 4;
}

// The elements that a thread should hold, if the problem is not small.
int elements_of_thread(const Problem& problem, const Packing& packing, int most_blocks,
                       const Target& target) {
  if (suits_longer_shares(problem, packing, most_blocks)) return kClusterLanes;
  if (packing.sums) return kSummingLanes;
  if (packing.across || most_blocks > 1) return kMaxLanes;
  if (packing.side_by_side > 1) return kGatheredLanes;
  const int packs = packs_of_thread(problem, packing.width, packing.widest);
  // Half the threads with 5 or 7 packs each leave no lane idle, which was 3 to 5% faster on an
  // H100.
  const int64_t slots = packing.slots(problem), half = threads_for(slots, packs) / 2;
  if (packs == 4 && half >= 128 && divide_up(slots, half) % 2 == 1 && packing.widest <= 8 &&
      has_one_varying_input(problem) && !fits_l2(problem, target))
    return 2 * packs * packing.widest;
  return std::min(packs * packing.widest, kMaxLanes);
}

// A row group has `lanes` threads, `spacing` apart, and each holds `unroll` packs.
struct RowGroup {
  int lanes, spacing, unroll;
};

// Also sets the launch's block and cluster.
RowGroup choose_row_group(Launch& launch, const Problem& problem, const Packing& packing,
                          const Target& target) {
  const bool small = packing.is_small, rounded = packing.is_rounded;
  const bool is_long = problem.row_length() >= kShortestRowOfCluster && !packing.has_transposed &&
                       !packing.across && !packing.sums;
  const int most_blocks = is_long ? most_cluster_blocks(*problem.program, target) : 1;
  const int least_threads = (small ? 256 : 128) << rounded;
  // Every thread merges each row of its packs, so for wide ones fewer threads hold more each.
  const int most_threads = packing.rows_of_pack() >= 8 && !small ? kMaxThreads / 2 : kMaxThreads;

  // A small problem waits on latency, so it takes all the threads that it can use.
  const int64_t slots = packing.slots(problem);
  const int slots_each =
      !small ? elements_of_thread(problem, packing, most_blocks, target) / packing.width
      : rounded && slots > least_threads ? 4
                                         : 1;
  int spacing = std::min(packing.side_by_side / packing.rows_of_pack(), kWarpSize);
  int lanes = threads_for(slots, slots_each, most_blocks * most_threads / spacing);
  // The blocks of a full cluster grow in steps, so that their registers stay full.
  if (!small && lanes > most_blocks * kClusterThreads && most_blocks > 1)
    lanes = std::min<int64_t>(round_up(divide_up(slots, slots_each), kWarpSize * kWarpSize), lanes);
  if (lanes == 1 && packing.across) spacing = kWarpSize;  // the same layout, but with no shuffles
  const int step = rounded && !small ? std::max(slots_each / 4, 1) : 1;
  const int needed = round_up(divide_up(slots, lanes), step);

  const int cluster = launch.cluster_blocks =
      lanes < kMaxThreads ? 1 : std::min(lanes / kClusterThreads, most_blocks);
  launch.threads = std::max(lanes * spacing / cluster, least_threads);
  if (cluster > 1) {
    const bool holds_more = suits_longer_shares(problem, packing, most_blocks);
    const bool would_spill = bytes_loaded(problem, packing.width) * needed >= kSpillingBytes;
    const int resident_threads = holds_more    ? kClusterResidentThreads
                                 : would_spill ? kMaxThreads / 2
                                               : kMaxThreads;
    launch.resident_blocks = std::max(resident_threads / launch.threads, 1);
  } else if (packing.sums) {
    launch.resident_blocks = kSummingThreads / launch.threads;
  } else if (small) {
    launch.most_threads = std::max(launch.threads, 2 * least_threads);
  }
  return {lanes, spacing, small ? int(std::bit_ceil(unsigned(needed))) : needed};
}

int shared_bytes_of(const Program& program, const Packing& packing, RowGroup group, int cluster) {
  if (cluster > 1) return cluster_cell_bytes(program, group.lanes);
  if (group.lanes * group.spacing <= kWarpSize) return 0;
  return (1 + packing.sums) * cell_bytes(program, packing.rows_of_pack() * group.spacing);
}

void add_operands(Launch& launch, const Problem& problem, int packed_rank, bool is_general,
                  const Target& target) {
  std::vector<Access> inputs, outputs;
  for (const Operand& input : problem.inputs()) {
    const Access access = access_for(input, runs_of(problem, input), launch.width, true);
    inputs.push_back(with_caching(access, problem, input, target));
  }
  for (const Operand& output : problem.outputs()) {
    outputs.push_back(fills_rows(problem, output) ? Access::kAligned : Access::kBroadcast);
  }
  add_inputs(launch, problem, inputs, packed_rank, is_general);
  launch.spell(", ");
  add_outputs(launch, problem, outputs, packed_rank);
}

}  // namespace

bool suits_row_strategy(const Problem& problem, const Target& target) {
  if (problem.program->reductions.size() > kMostRowReductions) return false;
  const int64_t length = problem.row_length();
  if (length <= kLongestRowOfBlock && problem.elements() < kSmallestInPasses) return true;
  const Operand* transposed = find_transposed(problem, problem.operands);
  if (!transposed) {
    // By elements, a softmax's backward pass took 1.6 times as long in a cluster on an H100.
    const bool is_slow = length % 2 == 1 && problem.elements() >= kSmallestInPasses &&
                         problem.program->reductions.size() > 2;
    const int blocks =
        is_flat(problem) && !is_slow ? most_cluster_blocks(*problem.program, target) : 1;
    return length <= kLongestRowOfBlock * blocks;
  }
  const int least_bytes = is_transposed(problem, problem.outputs()[0]) ? kSector : kPackBytes;
  return rows_within(least_bytes, *transposed) * length <= kLongestRowOfBlock;
}

int64_t longest_held_row(const Target& target) {
  return kLongestRowOfBlock * target.cluster_blocks();
}

int64_t summing_groups(int64_t rows, int64_t length, int64_t kept, const Target& target) {
  const int64_t resident =
      target.multiprocessors * kSummingThreads / threads_for(length, kSummingLanes);
  return divide_up(rows, divide_up(rows, std::max<int64_t>(resident / kept, 1)));
}

Launch plan_row(Problem& problem, const Target& target) {
  const Operand* transposed = find_transposed(problem, problem.operands);
  const auto summed = std::ranges::find_if(problem.outputs(), is_summed);
  const bool sums = summed != problem.outputs().end();
  order_rows(problem, transposed, sums ? &*summed : nullptr);

  const bool across = std::ranges::all_of(
      problem.outputs(), [&](const Operand& output) { return is_transposed(problem, output); });
  Packing packing{sums, transposed != nullptr, across,
                  transposed ? rows_side_by_side(problem, *transposed, across, sums, target) : 1};
  if (across) {
    const auto is_of_row = [&](int dim) { return problem.dims[dim].role == Role::kRow; };
    reorder(problem, order_by(problem.rank(), is_of_row));
  }
  choose_width(packing, problem, target);

  Launch launch("row", *problem.program, needs_wide_index(problem));
  launch.parts[0].by_rows = true;
  launch.accumulates = true;
  launch.width = packing.width;
  launch.pack_bytes = packing.width * largest_element(problem.operands);
  const RowGroup group = choose_row_group(launch, problem, packing, target);
  const int cluster = launch.cluster_blocks;
  const int groups_of_cluster = launch.threads * cluster / group.lanes;
  const int64_t slots = packing.slots(problem), rows = problem.elements() / (slots * packing.width);
  const int64_t groups = sums ? summed->view.extent : rows;
  launch.blocks = divide_up(groups, groups_of_cluster) * cluster;
  launch.shared_bytes = shared_bytes_of(*problem.program, packing, group, cluster);

  launch.put_index(rows);
  launch.put_index(slots);
  launch.put_index(std::bit_width(group.lanes - 1u), true);
  launch.put_index(groups_of_cluster, true);
  launch.put_index(sums ? groups : 0, true);
  launch.spell("Row<Program, ", across ? "kKept, " : "kReduced, ", packing.width, ", ",
               group.unroll, ", ", group.spacing, ", ", row_invariant_inputs(problem), ", ");
  const int packed_rank = across ? problem.rank() - row_rank(problem) : row_rank(problem);
  add_operands(launch, problem, packed_rank, packing.is_small, target);
  launch.spell(">");
  return launch;
}

}  // namespace singe
