// Derivatives of a program, as programs. They recompute what they need of it, in registers.
//
// `program` has elementwise outputs of one shape, or one reduction. The arguments of what is
// derived from it are, in this order: its inputs, the order of a norm or else the number of
// elements that a result reduces, its statistics, and the seeds.
#pragma once

#include <optional>

#include "program/program.h"

namespace singe {

// The reductions, over the same dims, that the derivatives of `program` read. Each may read those
// before it.
const std::vector<Subprogram>& statistics_of(const Program& program);

inline bool is_sum(const Subprogram& statistic) {
  return statistic.program->outputs[0].combiner == Combiner::sum;
}

// Whether the first statistic is the program's own result, with nothing lost in its dtype.
bool result_is_statistic(const Program& program);

// The inputs that a gradient of one of the outputs reaches.
const std::vector<int>& differentiable_inputs(const Program& program);

struct Pullback {
  std::optional<Subprogram> computed;
  // Where each gradient is, among the arguments and then the outputs of `computed`. Some are a seed
  // as it came, and some are each other.
  std::vector<int> places;
};

// From a gradient for each output, the gradients of the `dense` inputs and then of the `summed`.
// Each of those ends in a sum, for an input that was broadcast.
//
// `by_rows` is for a reduction over the last dim. The statistics that are sums are then row
// reductions of the pullback itself, which leaves those arguments unread.
const Pullback& pullback(const Program& program, const std::vector<int>& dense,
                         const std::vector<int>& summed, bool by_rows = false);

// From a tangent for each of the `moving` inputs, the tangent of the only output.
const Subprogram& pushforward(const Program& program, const std::vector<int>& moving);

}  // namespace singe
