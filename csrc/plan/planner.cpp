#include "plan/planner.h"

#include <bit>

#include "plan/march.h"
#include "plan/operand.h"
#include "plan/split.h"
#include "plan/strategies.h"

namespace singe {
namespace {

// With a thread for each element, it is about two blocks to a multiprocessor.
bool is_tiny(const Problem& problem, const Target& target) {
  return problem.elements() * 8 <= target.resident_threads();
}

// A copy has no use for its dtype. It moves the widest unit that every row and address allows.
void widen_copy(Problem& problem, const Target& target) {
  const int size = size_of(problem.operands[0].dtype);
  Dim& inner = problem.dims[0];
  uint64_t grain = inner.size | kPackBytes / size;
  for (const Operand& operand : problem.operands) {
    const Runs runs = runs_of(problem, operand);
    grain |= runs.stride == 1 ? runs.starts | runs.boundaries : 1;
  }
  // A tiny copy gains nothing by a unit that is less than a pack, and each is another kernel.
  const bool is_whole = grain % (kPackBytes / size) == 0;
  const int shift = is_whole || !is_tiny(problem, target) ? std::countr_zero(grain) : 0;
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
  // The elements of these are computed, so they have no bytes to move.
  const Layout source = problem.operands[0].layout;
  const bool is_computed = source == Layout::kPadGradient || source == Layout::kIota;
  if (problem.program->only_copies() && !is_computed) widen_copy(problem, target);
  if (wants_tiles(problem)) {
    if (std::optional<Launch> launch = plan_tiles(problem, target)) return std::move(*launch);
  }
  if (std::optional<Launch> launch = plan_march(problem, target)) return std::move(*launch);
  return plan_stream(problem, target);
}

}  // namespace

void lift(Problem& problem, Bindings& bindings) {
  bindings.add_to_key({std::bit_cast<int64_t>(problem.program), problem.rank(),
                       std::bit_cast<int64_t>(problem.order)});
  for (const Dim& dim : problem.dims) {
    bindings.add_to_key({dim.size, static_cast<int>(dim.role)});
    if (dim.role != Role::kPlain) bindings.add_to_key({dim.before, dim.source_size, dim.position});
  }
  for (Operand& operand : problem.operands) {
    const std::span<View> views = operand.views();
    bindings.add_to_key({std::ssize(views) << 8 | static_cast<int>(operand.layout) << 4 |
                         static_cast<int>(operand.border)});
    operand.slot = bindings.lift(operand.bits);
    for (View& view : views) bindings.lift(view);
  }
}

void plan(Problem& problem, const Target& target, std::vector<Launch>& launches) {
  if (problem.dim_with(Role::kRow) >= 0) return add_launch(plan_row(problem, target), launches);
  if (!problem.program->reductions.empty())
    return add_launch(plan_reduce(problem, target), launches);
  simplify(problem, problem.outputs()[0].views()[0]);
  std::vector<Problem> parts = split(problem);
  if (parts.empty()) return add_launch(plan_map(problem, target), launches);
  for (Problem& part : parts) plan(part, target, launches);
}

}  // namespace singe
