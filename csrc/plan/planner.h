#pragma once

#include "plan/launch.h"
#include "plan/problem.h"

namespace singe {

// Adds the launches that solve `problem`, which may run in any order, and uses the problem up.
// Its addresses must have been lifted; see bindings.h.
// A pure function of sizes, strides, alignments and dtypes.
void plan(Problem& problem, const Target& target, std::vector<Launch>& launches);

}  // namespace singe
