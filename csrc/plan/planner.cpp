#include "plan/planner.h"

#include <bit>
#include <limits>

#include "plan/operand.h"
#include "plan/split.h"
#include "plan/strategies.h"

namespace singe {
namespace {

// A copy has no use for its dtype. It moves the widest unit that every row and address allows.
void widen_copy(Problem& problem) {
  const int size = size_of(problem.operands[0].dtype);
  Dim& inner = problem.dims[0];
  uint64_t grain = inner.size | kPackBytes / size;
  for (const Operand& operand : problem.operands) {
    const Runs runs = runs_of(problem, operand);
    grain |= runs.stride == 1 ? runs.starts | runs.boundaries : 1;
  }
  const int shift = std::countr_zero(grain);
  const DType unit = unsigned_of_size(size << shift);
  problem.program = &conversion(unit, unit);
  inner.size >>= shift, inner.before >>= shift, inner.source_size >>= shift;
  for (Operand& operand : problem.operands) {
    operand.dtype = unit;
    for (View& view : operand.views()) {
      if (inner.role == Role::kConcatenated) view.extent >>= shift;
      for (int dim = 1; dim < problem.rank(); ++dim) view.strides[dim] >>= shift;
    }
  }
  if (inner.size == 1 && problem.rank() > 1) simplify(problem, problem.outputs()[0].views()[0]);
}

Launch plan_map(Problem& problem, const Target& target) {
  if (problem.program->only_copies() && problem.operands[0].layout != Layout::kPadGradient) {
    widen_copy(problem);
  }
  if (wants_tiles(problem)) {
    if (std::optional<Launch> launch = plan_tiles(problem, target)) return std::move(*launch);
  }
  return plan_stream(problem, target);
}

void add(Launch launch, std::vector<Launch>& launches) {
  if (launch.parameters.size() > kMaxParameterBytes) {
    throw Refusal("the operands have too many dims in all for one kernel: they take " +
                  std::to_string(launch.parameters.size()) + " bytes to describe, of at most " +
                  std::to_string(kMaxParameterBytes));
  }
  if (launch.blocks > std::numeric_limits<int32_t>::max()) {
    throw Refusal("the operands are too large for one kernel");
  }
  launches.push_back(std::move(launch));
}

}  // namespace

void plan(Problem& problem, const Target& target, std::vector<Launch>& launches) {
  if (problem.program->reduces()) return add(plan_reduce(problem, target), launches);
  if (problem.dim_with(Role::kRow) >= 0) return add(plan_row(problem, target), launches);
  if (problem.rotation.applies) return add(plan_rotary(problem, target), launches);
  simplify(problem, problem.outputs()[0].views()[0]);
  std::vector<Problem> parts = split(problem);
  if (parts.empty()) return add(plan_map(problem, target), launches);
  for (Problem& part : parts) plan(part, target, launches);
}

}  // namespace singe
