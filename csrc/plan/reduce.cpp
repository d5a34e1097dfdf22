#include <bit>

#include "plan/operand.h"
#include "plan/strategies.h"

namespace singe {
namespace {

// A reduction only reads, and runs at half occupancy, so each thread keeps more loads in flight.
constexpr int kBytesInFlight = 64;
constexpr int kResidentThreads = 1024;
constexpr int kMaxLoads = 16;
constexpr int kMaxThreads = 512;
constexpr int kMaxValues = 32;      // that a thread holds at once
constexpr int kMaxStateBytes = 64;  // of all the states of a thread
constexpr int kRowBytes = 256;      // that a block reads side by side, if it can
// Outputs go to more threads until there are this many waves of them, so that the last hardly
// counts.
constexpr int kWaves = 3;

uint64_t lowest_bit(uint64_t mask) { return mask & -mask; }
int64_t ceil_power(int64_t n) { return std::bit_ceil(uint64_t(n)); }

struct CombinerTraits {
  std::string_view name;
  int state_bytes;
};

CombinerTraits combiner_of(const Program& program, bool wide_index) {
  const ProgramOutput& output = program.outputs[0];
  const int size = size_of(program.nodes[output.node].dtype);
  const int with_position = 2 * std::max(size, wide_index ? 8 : 4);
  switch (output.combiner) {
    case Combiner::mean: return {"Mean", size};
    case Combiner::prod: return {"Product", size};
    case Combiner::amax: return {"Max", size};
    case Combiner::amin: return {"Min", size};
    case Combiner::any: return {"Any", size};
    case Combiner::all: return {"All", size};
    case Combiner::argmax: return {"ArgMax", with_position};
    case Combiner::argmin: return {"ArgMin", with_position};
    case Combiner::logsumexp: return {"LogSumExp", 2 * size};
    case Combiner::norm:
      if (output.order == 2) return {"Norm2", 2 * size};
      if (output.order == 3) return {"Norm3", 2 * size};
      return {output.order > 0 ? "PositiveNorm" : "NegativeNorm", 2 * size};
    default: return {"Sum", size};
  }
}

// The problem as a matrix of kept by reduced slots, with packs along the side of the fastest dim.
struct Matrix {
  bool along_reduced;
  bool interleaved;  // in memory, the other side comes right after a row
  int width, pack_bytes;
  int64_t row_length, slots_per_row;
  int64_t kept = 1, reduced = 1;  // elements
  int64_t kept_slots, reduced_slots;

  Matrix(const Problem& problem, const Operand& leader, int state_bytes) {
    const Dim& fastest = problem.dims[0];
    along_reduced = fastest.role == Role::kReduced;
    interleaved = problem.rank() > 1 && problem.dims[1].role != fastest.role;
    for (const Dim& dim : problem.dims) (dim.role == Role::kReduced ? reduced : kept) *= dim.size;
    row_length = std::max<int64_t>(fastest.size, 1);

    const bool dense = leader.layout == Layout::kStrided && leader.view.strides[0] == 1;
    width = dense ? widest_pack(*problem.program, problem.inputs()) : 1;
    if (!along_reduced) width = std::min(width, kMaxStateBytes / std::max(state_bytes, 8));
    // A window costs about 60 instructions, so narrower aligned packs are better unless they are
    // tiny.
    const int aligned = std::min<uint64_t>(
        width, dense ? lowest_bit(runs_of(problem, leader).starts | row_length) : 1);
    if (aligned * size_of(leader.dtype) >= 4 || row_length < width) width = aligned;
    pack_bytes = width * largest_element(problem.inputs());
    slots_per_row = divide_up(row_length, width);
    kept_slots = along_reduced ? kept : kept / row_length * slots_per_row;
    reduced_slots = along_reduced ? reduced / row_length * slots_per_row : reduced;
  }
};

// How a block's threads spread over the matrix; see `ReduceShape`.
struct Seating {
  int64_t near = 1, kept = 1, far = 1;
  int threads, owned = 1, unroll = 1;
  int64_t groups = 1, rounds = 1;

  int64_t reduced() const { return near * far; }
};

struct Appetite {
  int loads;        // of a thread in one round
  int state_bytes;  // for one kept slot
};

// Gives each output as few threads as coalescing and a full GPU need: merging them costs a round.
Seating seat_threads(const Matrix& matrix, Appetite appetite, int threads, int64_t resident) {
  const int64_t useful = ceil_power(divide_up(matrix.reduced_slots, appetite.loads));
  const int64_t needed =
      std::min(useful, ceil_power(divide_up(kWaves * resident, matrix.kept_slots)));
  const int64_t side_by_side = std::max(kRowBytes / matrix.pack_bytes, 1);
  const int64_t line = std::max(kLineBytes / matrix.pack_bytes, 1);

  Seating seating = {.threads = threads};
  if (!matrix.along_reduced) {
    const int64_t across =
        divide_up(matrix.slots_per_row, divide_up(matrix.slots_per_row, side_by_side));
    const int64_t coalescing = std::min(useful, matrix.interleaved ? divide_up(line, across) : 1);
    seating.far = std::min(std::max(needed, coalescing), threads / across);
  } else if (matrix.interleaved && matrix.slots_per_row < line &&
             matrix.reduced_slots > matrix.slots_per_row) {
    seating.near = std::min<int64_t>(ceil_power(matrix.slots_per_row), kWarpSize);
    const int64_t across =
        std::min(matrix.kept_slots, std::max<int64_t>(side_by_side / seating.near, 1));
    seating.far = std::clamp<int64_t>(needed / seating.near, 1, threads / (seating.near * across));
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

// Blocks that meet through memory add microseconds at the very end, so larger blocks come first.
Seating choose_seating(const Matrix& matrix, Appetite appetite, int64_t resident) {
  Seating seating = seat_threads(matrix, appetite, 256, resident);
  const bool large = matrix.kept_slots * matrix.reduced_slots >= resident * appetite.loads;
  while (large && seating.threads < kMaxThreads &&
         seating.groups * seating.threads * 10 < resident * 7) {
    seating = seat_threads(matrix, appetite, 2 * seating.threads, resident);
  }
  return seating;
}

// How many blocks share each group of outputs: as many as can all run at once.
int64_t choose_splits(const Seating& seating, int64_t resident) {
  // Meeting other blocks takes about as long as two rounds of loads.
  if (seating.rounds <= 3) return 1;
  const int64_t blocks = resident / seating.threads;
  int64_t splits = blocks / seating.groups;
  if (splits == 1 && seating.groups * 10 < blocks * 8) splits = 2 * blocks / seating.groups;
  return std::clamp<int64_t>(splits, 1, std::min<int64_t>(seating.rounds, kMaxSplits));
}

// The same problem, over one side of the matrix alone.
Problem side_of(const Problem& problem, Role role) {
  Problem side = problem;
  Order order;
  for (int dim = 0; dim < problem.rank(); ++dim) {
    if (problem.dims[dim].role == role) order.push_back(dim);
  }
  reorder(side, order);
  if (order.empty()) simplify(side, side.outputs()[0].view);
  return side;
}

Merged positions_of(const Problem& problem) {
  Merged positions;
  for (const Dim& dim : problem.dims) {
    if (dim.role == Role::kReduced) positions.append(dim.size, dim.position);
  }
  if (positions.sizes.empty()) positions.append(1, 0);
  return positions;
}

}  // namespace

Launch plan_reduce(Problem& problem, const Target& target) {
  const auto bytes_of = [&](const Operand& input) { return footprint(problem, input); };
  const Operand& leader = *std::ranges::max_element(problem.inputs(), {}, bytes_of);
  simplify(problem, (leader.layout == Layout::kStrided ? leader : problem.outputs()[0]).view);

  const Program& program = *problem.program;
  Launch launch("reduce", program, needs_wide_index(problem));
  const CombinerTraits combiner = combiner_of(program, launch.wide_index);
  const Matrix matrix(problem, leader, combiner.state_bytes);
  const Role packed_role = problem.dims[0].role;
  reorder(problem,
          order_by(problem.rank(), [&](int d) { return problem.dims[d].role != packed_role; }));
  const int width = launch.width = matrix.width;
  const int kept_width = matrix.along_reduced ? 1 : width;
  const bool even = matrix.row_length % width == 0;

  int loaded = 0;
  for (const Operand& input : problem.inputs()) {
    if (input.layout == Layout::kStrided && input.view.strides[0] != 0)
      loaded += width * size_of(input.dtype);
  }
  const int affordable =
      program.nodes.size() > 32 ? 1 : std::min(kMaxLoads, std::max(kMaxValues / width, 1));
  const int loads =
      std::bit_floor(unsigned(std::clamp(kBytesInFlight / std::max(loaded, 1), 1, affordable)));
  const int slot_state_bytes = kept_width * combiner.state_bytes;
  const int64_t resident = int64_t(target.multiprocessors) * kResidentThreads;
  const Seating seating = choose_seating(matrix, {loads, slot_state_bytes}, resident);

  const int64_t groups = seating.groups, round = seating.reduced() * seating.unroll;
  const int64_t rounds_per_split = divide_up(seating.rounds, choose_splits(seating, resident));
  const int64_t splits = divide_up(seating.rounds, rounds_per_split);
  launch.threads = seating.threads;
  const int thread_state_bytes = seating.owned * slot_state_bytes;
  launch.blocks = groups * splits;
  launch.pack_bytes = matrix.pack_bytes;
  if (program.nodes.size() <= 32 && loaded <= kBytesInFlight)
    launch.resident_blocks = kResidentThreads / launch.threads;
  if (seating.far > 1) launch.shared_bytes = launch.threads * thread_state_bytes;
  if (splits > 1) {
    launch.workspace_bytes =
        round_up(groups, 2) * 8 + launch.blocks * seating.kept * thread_state_bytes;
  }

  launch.put_index(matrix.kept_slots);
  launch.put_index(matrix.reduced_slots);
  launch.put_index(matrix.row_length);
  launch.put_divider(matrix.slots_per_row);
  launch.put_index(rounds_per_split * round);
  launch.put_divider(seating.near, true);
  launch.put_divider(seating.kept, true);
  launch.put_index(seating.far, true);
  launch.put_divider(groups, true);
  launch.put_index(splits, true);
  launch.align(8);
  const Merged positions = positions_of(problem);
  launch.put_offsets(positions.sizes, positions.strides);

  const ProgramOutput& result = program.outputs[0];
  launch.spell(
      "Reduce<Program, ", combiner.name, "<", traits(program.nodes[result.node].dtype).device_type,
      matrix.along_reduced ? ">, kReduced, " : ">, kKept, ",
      name_of(even ? Walk::kEven : Walk::kRagged), ", ", width, ", ", seating.owned, ", ",
      seating.unroll, splits > 1 ? ", true, " : ", false, ", positions.sizes.size(), ", List<");
  for (int slot = 0; slot < std::ssize(problem.inputs()); ++slot) {
    const Operand& input = problem.operands[slot];
    add_input(launch, problem, slot, access_for(input, runs_of(problem, input), width, even),
              std::ranges::count(problem.dims, packed_role, &Dim::role));
  }
  launch.spell(">, ");
  const Problem kept = side_of(problem, Role::kPlain);
  const Operand& output = kept.outputs()[0];
  const bool stores_packs = even && kept_width * size_of(output.dtype) <= kPackBytes &&
                            runs_of(kept, output).aligned(kept_width);
  add_output(launch, kept, 0, stores_packs ? Access::kAligned : Access::kScattered);
  launch.spell(">");

  launch.put(result.combiner == Combiner::mean ? double(matrix.reduced) : result.order);
  launch.put_bound_pair(kRendezvousSlot);
  return launch;
}

}  // namespace singe
