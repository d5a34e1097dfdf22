#pragma once

#include "plan/heads.h"

namespace singe {

// Arrays go by queries, keys and values.
struct RopeAppend {
  DType dtype, angle, length;
  int64_t batch, query_heads, key_heads, head_size, turned_pairs, capacity;
  bool interleaved;
  std::array<float, 2> eps, weight_offsets;
  View inputs[3], outputs[3];
  OptionalHeads norm_weights[2];
  View cos, sin, lengths;
};

void lift(RopeAppend& append, Bindings& bindings);
void plan(const RopeAppend& append, const Target& target, std::vector<Launch>& launches);

}  // namespace singe
