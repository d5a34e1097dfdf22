#pragma once

#include "ops/definition.h"

namespace singe {

// The derivative of an op that is linear in its one tensor, the first argument. A tangent goes
// through the op itself, and a gradient through `transpose`.
template <class Transpose>
Derivative linear_derivative(const char* op, Arguments arguments, Transpose transpose) {
  return {
      {},
      [transpose](const Tensors&, const Tensors& gradients, const TensorFlags&) -> Tensors {
        return {transpose(gradients[0])};
      },
      [op, options = arguments.slice(1).vec()](const Tensors&, const Tensors& tangents) {
        torch::jit::Stack stack = options;
        stack.insert(stack.begin(), tangents[0]);
        return call_op(op, std::move(stack));
      },
  };
}

}  // namespace singe
