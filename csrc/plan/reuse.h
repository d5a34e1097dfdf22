// Broadcast inputs that are read again only after much else has passed through L2, which would
// have lost them by then.
#pragma once

#include "plan/operand.h"

namespace singe {

// Asks L2 to hold on to `input`, if it is one and is small enough. That took a causal
// `masked_fill` from 0.95 to 1.01 of memory speed on an H100.
Access with_caching(Access access, const Problem& problem, const Operand& input,
                    const Target& target);

// For larger ones, distant parts of the output must advance together instead. It has `parts` equal
// parts, and each `ways` neighbours among them read the same elements.
struct Interleaving {
  int64_t parts = 1, ways = 1;
};

Interleaving interleaving_for_reuse(const Problem& problem, const Target& target);

}  // namespace singe
