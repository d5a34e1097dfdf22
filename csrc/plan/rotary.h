// The planner of a rotary embedding, which is no program over one box: each element needs its
// partner too.
#pragma once

#include "plan/heads.h"

namespace singe {

// Views have their strides over channels, tokens, heads and the batch, in that order.
struct Rotation {
  DType input, angle;
  bool interleaved, transposed, half_width;
  int64_t batch, query_heads, key_heads, tokens, head_size, rotary_dim;
  View inputs[2], outputs[2];  // of the queries and the keys
  View cos, sin;
};

// `x * cos + partner * sin`, where the kernel has given the sine its sign.
const Program& turning_program(DType x, DType angle);

void lift(Rotation& rotation, Bindings& bindings);
void plan(const Rotation& rotation, const Target& target, std::vector<Launch>& launches);

}  // namespace singe
