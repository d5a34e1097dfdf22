#include <bit>
#include <ranges>

#include "plan/operand.h"
#include "plan/planner.h"
#include "plan/strategies.h"
#include "plan/thread_layout.h"
#include "program/single_pass.h"

namespace singe {
namespace {

constexpr int kMaxLoads = 16;
constexpr int kMaxValues = 32;  // that a thread holds at once
// The states of a pack of results, which the largest block has room to merge.
constexpr int kMaxStateBytes = 96;
// A longer prologue takes fewer values at once, and then more registers than full occupancy leaves.
constexpr int kUnrolledNodes = 1024, kLongProgram = 64;

// The threads on a multiprocessor, and the registers in which each may load several inputs.
struct Occupancy {
  int threads, loaded_registers;
};
constexpr Occupancy kUsual = {1024, 24}, kRoomy = {512, 40};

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

// Puts the dims in the order of the largest input, which it returns.
const Operand& follow_leader(Problem& problem) {
  const auto bytes_of = [&](const Operand& input) { return footprint(problem, input); };
  const Operand& leader = problem.inputs().empty()
                              ? problem.outputs()[0]
                              : *std::ranges::max_element(problem.inputs(), {}, bytes_of);
  simplify(problem, (leader.has_order() ? leader : problem.outputs()[0]).view);
  return leader;
}

std::vector<int> output_slots(const Problem& problem, bool mapped) {
  std::vector<int> slots;
  for (int slot = 0; slot < std::ssize(problem.outputs()); ++slot) {
    if (is_mapped(problem.program->outputs[slot]) == mapped) slots.push_back(slot);
  }
  return slots;
}

// The widest pack that is whole and aligned in a mapped output.
int stored_width(const Problem& problem, const Operand& output) {
  int width = kPackBytes / size_of(output.dtype);
  while (width > 1 && (problem.dims[0].size % width || !runs_of(problem, output).aligned(width)))
    width /= 2;
  return width;
}

double order_of(const Problem& problem, const Node& reduction) {
  const Node& order = problem.program->nodes[reduction.args[1]];
  return reduction.op == Op::norm && order.op == Op::constant ? constant_value(order)
                                                              : problem.order;
}

// The `Both` of all the reductions, with a bound on the size of its state.
Combiner joint_combiner(const Problem& problem, const SinglePass& pass, bool wide_index) {
  const Program& program = *problem.program;
  const auto is_wide = [](const ProgramOutput& value) { return size_of(value.dtype) > 4; };
  const bool is_padded = pass.reductions.size() > 1 &&
                         (wide_index || std::ranges::any_of(pass.prologue->outputs, is_wide));
  Combiner joint = {"", 0};
  for (const int index : pass.reductions | std::views::reverse) {
    const Node& reduction = program.node_of(program.reductions[index]);
    const Combiner one = combiner_of(program, reduction, order_of(problem, reduction), wide_index);
    joint = {joint.type.empty() ? one.type : "Both<" + one.type + ", " + joint.type + ">",
             joint.state_bytes + int(round_up(one.state_bytes, is_padded ? 8 : 1))};
  }
  return joint;
}

// The `kStill` of kernels/reduce.cuh.
int still_inputs(const Problem& problem) {
  int bits = 0;
  for (int slot = 0; slot < std::min<int>(problem.inputs().size(), 31); ++slot) {
    const Operand& input = problem.operands[slot];
    bool is_still = input.layout == Layout::kStrided;
    for (int dim = 0; is_still && dim < problem.rank(); ++dim)
      is_still = problem.dims[dim].role != Role::kReduced || input.view.strides[dim] == 0;
    bits |= is_still << slot;
  }
  return bits;
}

// Fewer threads, if each must hold so much through its loop that it would spill. On an H100 that
// took 38% less time for the backward pass of a batch norm, and up to 25% more where nothing
// spills.
Occupancy occupancy_for(const Problem& problem, int widest, int state_bytes) {
  constexpr int kMostStillValues = 12, kMostStateBytes = 64;
  if (problem.dims[0].role == Role::kReduced) return kUsual;
  int still_values = 0;
  for (unsigned still = still_inputs(problem); still; still &= still - 1)
    still_values += problem.operands[std::countr_zero(still)].view.strides[0] ? widest : 1;
  return still_values > kMostStillValues || widest * state_bytes > kMostStateBytes ? kRoomy
                                                                                   : kUsual;
}

// The widest pack that the mapped outputs and the registers allow.
int widest_of(const Problem& problem, const SinglePass& pass, int state_bytes) {
  int widest =
      widest_pack(*problem.program, problem.inputs(), std::max<int64_t>(problem.dims[0].size, 1));
  for (const int slot : output_slots(problem, true))
    widest = std::min(widest, stored_width(problem, problem.outputs()[slot]));
  if (problem.dims[0].role == Role::kReduced) return widest;
  // Each lane has a state. For an arg-reduction or a norm of halves, four lanes took 5 to 15% less
  // time than eight on an H100.
  const bool is_narrowed = pass.reductions.size() == 1 && largest_element(problem.inputs()) > 1;
  while (widest * std::max(state_bytes, is_narrowed ? 4 : 8) > (is_narrowed ? 32 : kMaxStateBytes))
    widest /= 2;
  return widest;
}

// The slots that a thread loads before it combines any.
int loads_of_round(const Problem& problem, int width, int nodes, Occupancy occupancy) {
  const int affordable =
      std::clamp(std::min(kMaxValues, kUnrolledNodes / nodes) / width, 1, kMaxLoads);
  int loads = kBytesInFlight / std::max(bytes_loaded(problem, width), 1);
  // Inputs that the caches serve take registers too, and one that is scattered takes more.
  const unsigned still = still_inputs(problem);
  int registers = 0, inputs = 0;
  for (int slot = 0; const Operand& input : problem.inputs()) {
    const bool is_still = slot < 31 && still >> slot++ & 1;
    if (is_still || !input.moves_packs()) continue;
    const int64_t stride = input.view.strides[0], size = size_of(input.dtype);
    registers +=
        stride == 1 ? divide_up(width * size, 4) : divide_up(size, 4) * (stride ? width : 1);
    ++inputs;
  }
  if (inputs > 1) loads = std::min(loads, occupancy.loaded_registers / registers);
  return std::bit_floor(unsigned(std::clamp(loads, 1, affordable)));
}

}  // namespace

bool maps_well_while_reducing(Problem problem) {
  // A small problem waits for a second launch longer than for narrow stores.
  constexpr int64_t kSmallProblem = 1 << 18;
  constexpr size_t kMostNodes = 128, kMostOperands = 16;

  if (problem.program->nodes.size() > kMostNodes || problem.operands.size() > kMostOperands)
    return false;
  if (problem.elements() < kSmallProblem) return true;
  const Operand& leader = follow_leader(problem);
  return leader.has_order() && leader.view.strides[0] == 1 &&
         std::ranges::all_of(problem.outputs(), [&](const Operand& output) {
           const bool is_mapped =
               footprint(problem, output) == problem.elements() * size_of(output.dtype);
           return !is_mapped || (stored_width(problem, output) >= 4 &&
                                 problem.dims[0].size * size_of(output.dtype) >= kSector);
         });
}

Launch plan_reduce(Problem& problem, const Target& target) {
  const Operand& leader = follow_leader(problem);
  const SinglePass& pass = *as_single_pass(*problem.program);
  const int nodes = pass.prologue->nodes.size();
  Launch launch("reduce", *problem.program, needs_wide_index(problem));
  launch.parts = {{"Prologue", pass.prologue}, {"Epilogue", pass.epilogue}};
  const Combiner combiner = joint_combiner(problem, pass, launch.wide_index);
  const std::vector<int> finished = output_slots(problem, false),
                         mapped = output_slots(problem, true);

  const int widest = widest_of(problem, pass, combiner.state_bytes);
  const Occupancy occupancy = occupancy_for(problem, widest, combiner.state_bytes);
  const int64_t resident = int64_t(target.multiprocessors) *
                           std::min(occupancy.threads, target.threads_per_multiprocessor);
  const Matrix matrix(problem, leader, widest, combiner.state_bytes, resident);
  const Role packed_role = problem.dims[0].role;
  reorder(
      problem, order_by(problem.rank(), [&](int d) {
        return d == 0 || d == matrix.striped_dim ? 0 : problem.dims[d].role == packed_role ? 1 : 2;
      }));
  const int width = launch.width = matrix.width;
  const int kept_width = matrix.along_reduced ? 1 : width;
  const bool even = matrix.row_length % width == 0;
  const Walk walk = matrix.striped_dim > 0 ? Walk::kStriped : even ? Walk::kEven : Walk::kRagged;

  const int loads = loads_of_round(problem, width, nodes, occupancy);
  const int slot_state_bytes = kept_width * combiner.state_bytes;
  const ThreadLayout layout = choose_thread_layout(matrix, {loads, slot_state_bytes}, resident);

  const int64_t groups = layout.groups, round = layout.reduced() * layout.unroll;
  const int64_t rounds_per_split = divide_up(layout.rounds, choose_splits(layout, resident));
  const int64_t splits = divide_up(layout.rounds, rounds_per_split);
  // Longer rows would split these groups, so both take one kernel.
  const bool may_split =
      splits > 1 || (groups <= target.multiprocessors && layout.unroll == loads &&
                     (groups == 1 || layout.reduced() > 1));
  launch.threads = layout.threads;
  launch.accumulates = true;
  const int thread_state_bytes = layout.owned * slot_state_bytes;
  launch.blocks = groups * splits;
  launch.pack_bytes = matrix.pack_bytes;
  if (nodes <= kLongProgram && bytes_loaded(problem, width) <= kBytesInFlight)
    launch.resident_blocks = occupancy.threads / launch.threads;
  if (layout.far > 1) launch.shared_bytes = launch.threads * thread_state_bytes;
  if (splits > 1) {
    launch.workspace_bytes =
        round_up(groups, 2) * 8 + launch.blocks * layout.kept * thread_state_bytes;
  }

  launch.put_index(matrix.kept_slots);
  launch.put_index(matrix.reduced_slots);
  launch.put_index(matrix.row_length);
  launch.put_divider(matrix.slots_per_row);
  launch.put_divider(matrix.rows);
  launch.put_index(rounds_per_split * round);
  launch.put_divider(layout.near, true);
  launch.put_divider(layout.kept, true);
  launch.put_index(layout.far, true);
  launch.put_divider(groups, true);
  launch.put_index(splits, true);
  launch.align(8);
  const Merged positions = positions_of(problem);
  launch.put_offsets(positions.sizes, positions.strides);

  launch.spell("Reduce<Prologue, Epilogue, ", combiner.type,
               matrix.along_reduced ? ", kReduced, " : ", kKept, ", name_of(walk), ", ", width,
               ", ", layout.owned, ", ", layout.unroll, may_split ? ", true, " : ", false, ",
               positions.sizes.size(), ", ");
  std::vector<Access> access;
  for (const Operand& input : problem.inputs()) {
    access.push_back(access_for(input, runs_of(problem, input), width, even));
  }
  const int packed_rank = std::ranges::count(problem.dims, packed_role, &Dim::role);
  add_inputs(launch, problem, access, packed_rank);
  launch.spell(", ");
  const Problem kept = side_of(problem, Role::kPlain);
  launch.spell_list(finished.size(), [&](int at) {
    const Operand& output = kept.outputs()[finished[at]];
    const bool stores_packs = even && kept_width * size_of(output.dtype) <= kPackBytes &&
                              runs_of(kept, output).aligned(kept_width);
    add_output(launch, kept, finished[at], stores_packs ? Access::kAligned : Access::kScattered);
  });
  // With one round there is nothing to save, and with none nothing to load.
  const int still = layout.rounds > 1 ? still_inputs(problem) : 0;
  if (!mapped.empty() || still) {
    launch.spell(", ");
    launch.spell_list(mapped.size(), [&](int at) {
      add_output(launch, problem, mapped[at], Access::kAligned, packed_rank);
    });
    launch.spell(", ", still);
  }
  launch.spell(">");

  for (const int index : pass.reductions) {
    const Node& reduction = problem.program->node_of(problem.program->reductions[index]);
    launch.put(reduction.op == Op::mean ? double(matrix.reduced) : order_of(problem, reduction));
  }
  launch.put_bound_pair(kRendezvousSlot);
  return launch;
}

}  // namespace singe
