#pragma once

#include "plan/launch.h"
#include "plan/problem.h"

namespace singe {

// Adds the launches that solve `problem`, to run in their order, and uses the problem up.
// Its addresses must have been lifted; see bindings.h.
// A pure function of sizes, strides, alignments and dtypes.
void plan(Problem& problem, const Target& target, std::vector<Launch>& launches);

// Whether a kernel can hold the rows of `problem`, and would beat a pass for each row reduction.
bool suits_row_strategy(const Problem& problem);

// The `extent` that suits a summed output.
int64_t summing_groups(int64_t rows, int64_t length, const Target& target);

}  // namespace singe
