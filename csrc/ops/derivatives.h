// What the derivatives of several ops have in common.
#pragma once

#include "dispatch/definition.h"

namespace singe {

// `tensor` itself, if it has that dtype.
inline Tensor in_dtype(const Tensor& tensor, ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : call_op("cast", {tensor, dtype})[0];
}

inline Tensor pad_with_zeros(const Tensor& x, c10::SymIntArrayRef amounts) {
  return call_op("pad", {x, amounts, "constant", IValue()})[0];
}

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
