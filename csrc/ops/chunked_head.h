// The loss of a head and its gradients, a few thousand tokens at a time.
#pragma once

#include "ops/loss.h"

namespace singe {

struct Head {
  // The arguments that can have a gradient, and which of them are to get one.
  enum Parameter { kInput, kWeight, kBias, kParameters };
  using Mask = std::array<bool, kParameters>;

  const Tensor& parameter(int which) const {
    return which == kInput ? input : which == kWeight ? weight : bias;
  }

  Tensor input, weight, target, bias, class_weight;
  LossOptions options;
  std::optional<int64_t> chunk = {};  // in tokens, for tests, whose logits would all fit in one
  Tensor upstream = {};               // the gradient of each token's loss, if that is known
  Mask wanted = {};
};

// Whether the weight's gradient is kept in bfloat16, and not in the dtype of the loss.
bool has_bfloat16_gradient(const Head& head);

// Fills `loss` and the `gradients` that are wanted, which are right up to `factor`.
void compute_in_chunks(const Head& head, const Tensor& loss, const Tensor& factor,
                       const Tensors& gradients);

}  // namespace singe
