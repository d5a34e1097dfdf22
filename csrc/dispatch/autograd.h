// Attaches derivatives as ATen's own ops do, with a node and `_set_fw_grad`. Unlike a custom
// `autograd::Function`, that works under torch.func and in forward mode.
#pragma once

#include "dispatch/definition.h"

namespace singe {

// Whether any argument wants a gradient or carries a tangent.
bool needs_autograd(Arguments arguments);

class History {
 public:
  // Before the op runs: refuses what autograd cannot follow. `written` are its destinations.
  History(const Definition& definition, Arguments arguments, Tensors written);

  // After it has run, with what it returned.
  void record(const Tensors& results);

 private:
  void attach_node(Derivative derivative, const Tensors& results);
  void attach_tangents(const Derivative& derivative, const Tensors& results);

  const Definition& definition_;
  Arguments arguments_;
  Tensors inputs_, written_;
  TensorFlags wanted_;
  torch::autograd::edge_list edges_;
};

}  // namespace singe
