// Derivatives of a program, as programs. They recompute what they need of it, in registers.
#pragma once

#include <optional>

#include "program/rewrites.h"

namespace singe {

// The inputs that the gradient of each output reaches.
const std::vector<std::vector<int>>& differentiable_inputs(const Program& program);

// The reduction that an output only converts, if its derivative reads its result.
std::optional<NodeId> reduction_behind(const Program& program, const ProgramOutput& output);

// Whether an output holds that reduction with nothing lost, and so can spare the derivative a pass.
bool holds_reduction(const Program& program, const ProgramOutput& output);

// A gradient is summed wherever a value was broadcast, so a pullback depends on the call's shapes.
struct PullbackRequest {
  struct Input {
    DimMask varying;  // the dims whose size is not 1
    int rank;
    bool wanted;
    auto operator<=>(const Input&) const = default;
  };
  struct Output {
    bool has_gradient, has_result;
    auto operator<=>(const Output&) const = default;
  };

  const Program* program;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  // For each output and then each reduction's argument, the first of these with the same shape.
  std::vector<int> shapes;
  bool takes_weights = false;  // whether the caller can multiply a gather's terms as it adds them

  auto operator<=>(const PullbackRequest&) const = default;
};

// Its arguments are the program's inputs, its results, their gradients, and then the `counts`. The
// results and their gradients have no dims squeezed.
struct Pullback {
  // The number of elements along some dims of one of the request's shapes. Past their end, `shape`
  // goes on through the inputs.
  struct Count {
    int shape;
    DimMask dims;
  };

  std::optional<Subprogram> computed;
  std::vector<Count> counts;
  // For each input, where its gradient is among the arguments and then the outputs of `computed`,
  // or -1. One that is an argument may still have to be expanded.
  std::vector<int> places;
  // The same for each gather whose gradient is still to be added to that of its table.
  std::vector<int> gather_places;
  // For each gather, the argument that its terms are still to be multiplied by, or -1.
  std::vector<int> weight_places;
};

const Pullback& pullback(const PullbackRequest& request);

// Its arguments are the program's inputs, and then a tangent for each of the `moving` ones. It
// gives the tangent of each output that those reach.
const Subprogram& pushforward(const Program& program, const std::vector<int>& moving);

}  // namespace singe
