#include <bit>

#include "plan/operand.h"
#include "plan/strategies.h"

namespace singe {
namespace {

// A reduction only reads, and runs at half occupancy, so each thread keeps more loads in flight.
#define kBytesInFlight knob(20, 64)
#define kResidentBlocks knob(21, 4)
constexpr int kMaxLoads = 8;
constexpr int kMaxStateBytes = 64;  // of all the states of a thread
#define kRowBytes knob(22, 256)     // that a block reads side by side, if it can
// Rounds of loads that a thread should get before the work goes to more threads or blocks.
#define kRounds knob(23, 2)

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
    case Combiner::amax:
    case Combiner::any: return {"Max", size};
    case Combiner::amin:
    case Combiner::all: return {"Min", size};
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

    // Alignment has no say in the width, so the order of additions does not depend on an address.
    const bool dense = leader.layout == Layout::kStrided && leader.view.strides[0] == 1;
    width = dense ? widest_pack(*problem.program, problem.inputs()) : 1;
    width = std::min<int64_t>(width, ceil_power(row_length));
    if (!along_reduced) width = std::min(width, kMaxStateBytes / state_bytes);
    pack_bytes = width * largest_element(problem.inputs());
    slots_per_row = divide_up(row_length, width);
    kept_slots = along_reduced ? kept : kept / row_length * slots_per_row;
    reduced_slots = along_reduced ? reduced / row_length * slots_per_row : reduced;
  }
};

// How a block's threads spread over the matrix; see `ReduceShape`.
struct Seating {
  int64_t near = 1, kept = 1, far = 1;
  int owned = 1, unroll = 1;

  int64_t reduced() const { return near * far; }
};

Seating seat_threads(const Matrix& matrix, int loads, int most_owned, const Target& target) {
  // Many outputs fill the GPU by themselves. With few, every thread that can load should.
  const int64_t all_threads = int64_t(target.multiprocessors) * kResidentBlocks * kThreads;
  const bool plenty = matrix.kept_slots * matrix.reduced_slots >= all_threads * loads * kRounds;
  const int64_t useful =
      ceil_power(divide_up(matrix.reduced_slots, loads * (plenty ? kRounds : 1)));
  const int64_t side_by_side = std::max(kRowBytes / matrix.pack_bytes, 1);

  Seating seating;
  if (!matrix.along_reduced) {
    const int64_t across = divide_up(matrix.slots_per_row, divide_up(matrix.slots_per_row, side_by_side));
    seating.far = std::min(useful, kThreads / across);
  } else if (matrix.interleaved && matrix.slots_per_row < side_by_side / 2 &&
             matrix.reduced_slots > matrix.slots_per_row) {
    seating.near = std::min<int64_t>(ceil_power(matrix.slots_per_row), kWarpSize);
    const int64_t across = std::min(matrix.kept_slots, side_by_side / seating.near);
    seating.far = std::clamp<int64_t>(useful / seating.near, 1, kThreads / (seating.near * across));
  } else {
    seating.near = std::min<int64_t>(useful, kWarpSize);
    seating.far = std::min<int64_t>(useful, kThreads) / seating.near;
  }
  seating.kept = std::min(kThreads / seating.reduced(), matrix.kept_slots);
  seating.unroll = std::min<int64_t>(loads, ceil_power(divide_up(matrix.reduced_slots, seating.reduced())));
  if (plenty) seating.owned = std::min(loads / seating.unroll, most_owned);
  return seating;
}

// How many blocks share each group of outputs. They should all run at once, or else in so many
// waves that the last one hardly matters.
int64_t choose_splits(int64_t groups, int64_t rounds, const Target& target) {
  const int64_t resident = target.multiprocessors * kResidentBlocks;
  int64_t splits = resident / groups;
  if (splits * groups * 10 < resident * 7 || knob(24, 0)) {
    splits = std::max(splits, std::min(divide_up(knob(24, 4) * resident, groups), rounds / kRounds));
  }
  // Meeting other blocks takes about as long as two rounds of loads.
  return rounds <= 3 ? 1 : std::clamp<int64_t>(splits, 1, std::min<int64_t>(rounds, kMaxSplits));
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
  reorder(problem, order_by(problem.rank(), [&](int d) { return problem.dims[d].role != packed_role; }));
  const int width = launch.width = matrix.width;
  const int kept_width = matrix.along_reduced ? 1 : width;
  const bool even = matrix.row_length % width == 0;

  int loaded = 0;
  for (const Operand& input : problem.inputs()) {
    if (input.layout == Layout::kStrided && input.view.strides[0] != 0) loaded += width * size_of(input.dtype);
  }
  const int affordable = program.nodes.size() > 32 ? 1 : kMaxLoads;
  const int loads = std::bit_floor(unsigned(std::clamp(kBytesInFlight / std::max(loaded, 1), 1, affordable)));
  const int slot_state_bytes = kept_width * combiner.state_bytes;
  const Seating seating = seat_threads(matrix, loads, kMaxStateBytes / slot_state_bytes, target);

  const int64_t groups = divide_up(matrix.kept_slots, seating.kept * seating.owned);
  const int64_t round = seating.reduced() * seating.unroll;
  const int64_t rounds = std::max<int64_t>(divide_up(matrix.reduced_slots, round), 1);
  const int64_t rounds_per_split = divide_up(rounds, choose_splits(groups, rounds, target));
  const int64_t splits = divide_up(rounds, rounds_per_split);
  const int thread_state_bytes = seating.owned * slot_state_bytes;
  launch.blocks = groups * splits;
  launch.pack_bytes = matrix.pack_bytes;
  if (program.nodes.size() <= 32 && loaded <= kBytesInFlight) launch.resident_blocks = kResidentBlocks;
  if (seating.far > 1) launch.shared_bytes = kThreads * thread_state_bytes;
  if (splits > 1) {
    launch.workspace_bytes = round_up(groups, 2) * 8 + launch.blocks * seating.kept * thread_state_bytes;
  }

  launch.put_index(matrix.kept_slots);
  launch.put_index(matrix.reduced_slots);
  launch.put_index(matrix.along_reduced ? matrix.reduced : matrix.kept);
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
  launch.spell("Reduce<Program, ", combiner.name, "<", traits(program.nodes[result.node].dtype).device_type,
               matrix.along_reduced ? ">, kReduced, " : ">, kKept, ",
               name_of(even ? Walk::kEven : Walk::kRagged), ", ", width, ", ", seating.owned, ", ",
               seating.unroll, splits > 1 ? ", true, " : ", false, ", positions.sizes.size(), ", List<");
  for (int slot = 0; slot < std::ssize(problem.inputs()); ++slot) {
    const Operand& input = problem.operands[slot];
    add_input(launch, problem, slot, access_for(input, runs_of(problem, input), width, even));
  }
  launch.spell(">, ");
  const Problem kept = side_of(problem, Role::kPlain);
  const Operand& output = kept.outputs()[0];
  const bool stores_packs = even && kept_width * size_of(output.dtype) <= kPackBytes &&
                            runs_of(kept, output).aligned(kept_width);
  add_output(launch, kept, 0, stores_packs ? Access::kAligned : Access::kScattered);
  launch.spell(">");

  launch.put(result.combiner == Combiner::mean ? double(matrix.reduced) : result.order);
  launch.rendezvous_offset = launch.parameters.size();
  launch.put(Rendezvous{});
  return launch;
}

}  // namespace singe
