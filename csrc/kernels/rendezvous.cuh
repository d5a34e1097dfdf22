// Lets the blocks that share some outputs find out which of them finishes last.
//
// The counters live in an uninitialised workspace, so there is no memset to launch and no state for
// streams or graphs to share. A counter is valid once its upper bits hold this launch's random tag:
// whoever first finds something else there installs the tag. The last block wipes it again, since a
// graph replays with the same tag. Leftover bytes equal the tag with probability 2^-51.
#pragma once

#include "pack.cuh"

namespace singe {

struct Rendezvous {
  static constexpr u64 kCountMask = 0xfff;

  u64* workspace;
  u64 tag;

  // Called early, so that the read is hidden behind the block's work.
  SINGE_FN u64 peek(Index group) const {
    return thread_index() == 0 ? atomic_load(workspace + group) : 0;
  }

  // True for one block of the group, which then sees all that the others wrote before arriving.
  SINGE_FN bool arrive(Index group, u64 peeked, u32 blocks) const {
    sync_block();
    bool last = false;
    if (thread_index() == 0) {
      u64* counter = workspace + group;
      if ((peeked & ~kCountMask) != tag) atomic_replace(counter, peeked, tag);
      last = (atomic_increment(counter) & kCountMask) + 1 == blocks;
      if (last) store(counter, u64(0));
    }
    return any_in_block(last);
  }
};

}  // namespace singe
