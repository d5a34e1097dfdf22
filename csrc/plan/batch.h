// Joins launches of the streaming strategy into one launch of kernels/batch.cuh.
#pragma once

#include "plan/launch.h"

namespace singe {

bool can_be_batched(const Launch& launch);

// Whether two launches run the same kernel.
bool are_alike(const Launch& a, const Launch& b);

// A launch that has room for many like `member`, and holds none yet.
Launch empty_batch(const Launch& member);

// Makes `member`, with its `parameters` bound, the one at `place`. False if there is no room.
bool add_to_batch(Launch& batch, int place, const Launch& member, const void* parameters);

}  // namespace singe
