#include "plan/reuse.h"

namespace singe {
namespace {

// Each way is a stream of its own through memory, and more than this cost more than they save.
constexpr int kMaxWays = 8;

// The bytes of L2 that data can count on, beside the writes that pass through. On the largest
// chips, such as the A100, H100 and B200, it has two halves that each keep their own copy.
int64_t usable_l2(const Target& target) {
  const bool has_halves =
      target.architecture == 80 || target.architecture / 10 == 9 || target.architecture / 10 == 10;
  return target.l2_bytes / (has_halves ? 8 : 4);
}

Interleaving repeats_of(const Problem& problem, const Operand& input, const Target& target) {
  Interleaving repeats;
  if (input.layout != Layout::kStrided) return repeats;
  int64_t traffic = 0, parts = 1;
  for (const Operand& operand : problem.operands) traffic += footprint(problem, operand);
  for (int dim = problem.rank(); dim-- > 1;) {
    parts *= problem.dims[dim].size;
    if (traffic / parts < usable_l2(target)) break;
    const Dims& strides = input.view.strides;
    if (strides[dim] == 0 && strides[dim - 1] != 0) repeats = {parts, problem.dims[dim].size};
  }
  return repeats;
}

bool should_stay_cached(const Problem& problem, const Operand& input, const Target& target) {
  return repeats_of(problem, input, target).ways > 1 &&
         footprint(problem, input) <= usable_l2(target);
}

}  // namespace

Access with_caching(Access access, const Problem& problem, const Operand& input,
                    const Target& target) {
  return access == Access::kAligned && should_stay_cached(problem, input, target)
             ? Access::kResident
             : access;
}

Interleaving interleaving_for_reuse(const Problem& problem, const Target& target) {
  for (const Operand& input : problem.inputs()) {
    const auto [parts, repeats] = repeats_of(problem, input, target);
    if (repeats > 1 && !should_stay_cached(problem, input, target)) {
      return {parts, divide_up(repeats, divide_up(repeats, kMaxWays))};
    }
  }
  return {};
}

}  // namespace singe
