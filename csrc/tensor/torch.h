// All of torch that the ops use, as one precompiled header, and all that differs between releases.
#ifndef SINGE_TENSOR_TORCH_H
#define SINGE_TENSOR_TORCH_H

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>
#include <c10/util/safe_numerics.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include <charconv>
#include <map>
#include <shared_mutex>
#include <span>

namespace singe {

using at::Tensor;
using c10::IValue;
using c10::ScalarType;
using c10::SymInt;
using Arguments = c10::ArrayRef<IValue>;
using Tensors = std::vector<Tensor>;

// Autograd nodes are held by shared_ptr up to some release, and by intrusive_ptr after it.
template <class Node, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    // Unqualified, so that it is looked up only where it exists. It frees long chains in a loop.
    return std::shared_ptr<Node>(new Node(std::forward<Arguments>(arguments)...),
                                 [](auto* node) { deleteNode(node); });
  }
}

}  // namespace singe

#endif  // SINGE_TENSOR_TORCH_H
