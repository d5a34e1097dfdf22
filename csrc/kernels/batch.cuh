// Many problems of one variant of the streaming strategy, in one launch.
#pragma once

#include "stream.cuh"

namespace singe {

// Each member has its own addresses, sizes and numbers, and a range of the blocks.
template <class Member, u32 kCapacity>
struct Batch {
  u32 first_blocks[kCapacity];  // the largest number, for a place that is not used
  Member members[kCapacity];

  SINGE_FN void run() const {
    u32 found = 0;
#pragma unroll
    for (u32 count = kCapacity; count > 1; count -= count / 2) {
      if (first_blocks[found + count / 2] <= block_index()) found += count / 2;
    }
    members[found].run(block_index() - first_blocks[found]);
  }
};

}  // namespace singe
