// Whether strided tensors share memory. ATen gives up on any view with gaps, which would let
// `copy_(x[:, 1:], x[:, :-1])` race. These search for a shared byte, and say "maybe" only when the
// strides are so entangled that the search runs out of steps.
#pragma once

#include "plan/per_dim.h"

namespace singe {

struct Region {
  uintptr_t address;
  int64_t element_bytes;
  Dims sizes, strides;  // strides in elements
};

bool may_overlap(const Region& a, const Region& b);
bool may_overlap_itself(const Region& region);

}  // namespace singe
