// Derivatives of a program, as programs. They recompute what they need of it, in registers.
//
// `program` has elementwise outputs of one shape, or one reduction. The arguments of what is
// derived from it are, in this order: its inputs, the number of elements that a result reduces, its
// statistics, and the seeds.
#pragma once

#include "program/program.h"

namespace singe {

// The reductions, over the same dims, that the derivatives of `program` read. Each may read those
// before it.
const std::vector<Subprogram>& statistics_of(const Program& program);

// The inputs that a gradient of one of the outputs reaches.
const std::vector<int>& differentiable_inputs(const Program& program);

// From a gradient for each output, the gradients of the `wanted` inputs. With `summed` each ends in
// a sum, for an input that was broadcast.
const Subprogram& pullback(const Program& program, const std::vector<int>& wanted, bool summed);

// From a tangent for each of the `moving` inputs, the tangent of the only output.
const Subprogram& pushforward(const Program& program, const std::vector<int>& moving);

}  // namespace singe
