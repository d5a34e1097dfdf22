#include <bit>

#include "plan/operand.h"
#include "plan/strategies.h"
#include "plan/thread_layout.h"
#include "program/device_code.h"

namespace singe {
namespace {

// A reduction only reads, and runs at half occupancy, so each thread keeps more loads in flight.
constexpr int kBytesInFlight = 64;
constexpr int kResidentThreads = 1024;
constexpr int kMaxLoads = 16;
constexpr int kMaxValues = 32;  // that a thread holds at once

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
  const Operand& leader = problem.inputs().empty()
                              ? problem.outputs()[0]
                              : *std::ranges::max_element(problem.inputs(), {}, bytes_of);
  simplify(problem, (leader.has_order() ? leader : problem.outputs()[0]).view);

  const auto [prologue, epilogue] = split_at_reduction(*problem.program);
  const Program& program = *prologue;
  const DType accumulator = program.outputs[0].dtype;
  Launch launch("reduce", *problem.program, needs_wide_index(problem));
  launch.parts = {{"Prologue", prologue}, {"Epilogue", epilogue}};
  const Op op = problem.program->node_of(problem.program->reductions[0]).op;
  const int state_size = state_bytes(op, accumulator, launch.wide_index);
  const int64_t resident = int64_t(target.multiprocessors) *
                           std::min(kResidentThreads, target.threads_per_multiprocessor);
  const Matrix matrix(problem, leader, state_size, resident);
  const Role packed_role = problem.dims[0].role;
  reorder(
      problem, order_by(problem.rank(), [&](int d) {
        return d == 0 || d == matrix.striped_dim ? 0 : problem.dims[d].role == packed_role ? 1 : 2;
      }));
  const int width = launch.width = matrix.width;
  const int kept_width = matrix.along_reduced ? 1 : width;
  const bool even = matrix.row_length % width == 0;
  const Walk walk = matrix.striped_dim > 0 ? Walk::kStriped : even ? Walk::kEven : Walk::kRagged;

  const int loaded = bytes_loaded(problem, width);
  const int affordable =
      program.nodes.size() > 32 ? 1 : std::min(kMaxLoads, std::max(kMaxValues / width, 1));
  const int loads =
      std::bit_floor(unsigned(std::clamp(kBytesInFlight / std::max(loaded, 1), 1, affordable)));
  const int slot_state_bytes = kept_width * state_size;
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
  if (program.nodes.size() <= 32 && loaded <= kBytesInFlight)
    launch.resident_blocks = kResidentThreads / launch.threads;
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

  launch.spell("Reduce<Prologue, Epilogue, ", combiner_name(op, problem.order), "<",
               traits(accumulator).device_type,
               matrix.along_reduced ? ">, kReduced, " : ">, kKept, ", name_of(walk), ", ", width,
               ", ", layout.owned, ", ", layout.unroll, may_split ? ", true, " : ", false, ",
               positions.sizes.size(), ", ");
  std::vector<Access> access;
  for (const Operand& input : problem.inputs()) {
    access.push_back(access_for(input, runs_of(problem, input), width, even));
  }
  add_inputs(launch, problem, access, std::ranges::count(problem.dims, packed_role, &Dim::role));
  launch.spell(", ");
  const Problem kept = side_of(problem, Role::kPlain);
  const Operand& output = kept.outputs()[0];
  const bool stores_packs = even && kept_width * size_of(output.dtype) <= kPackBytes &&
                            runs_of(kept, output).aligned(kept_width);
  add_output(launch, kept, 0, stores_packs ? Access::kAligned : Access::kScattered);
  launch.spell(">");

  launch.put(op == Op::mean ? double(matrix.reduced) : problem.order);
  launch.put_bound_pair(kRendezvousSlot);
  return launch;
}

}  // namespace singe
