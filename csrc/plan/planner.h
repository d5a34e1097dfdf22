// The planner of a program over one box of elements, which most ops use. An op may bring its own,
// as rotary.h does: a type that describes a call, with these same two functions.
#pragma once

#include "plan/bindings.h"

namespace singe {

void lift(Problem& problem, Bindings& bindings);

// Adds the launches that solve `problem`, to run in their order, and uses the problem up.
// Its addresses must have been lifted; see bindings.h.
// A pure function of sizes, strides, alignments and dtypes.
void plan(Problem& problem, const Target& target, std::vector<Launch>& launches);

// Whether a kernel can hold the rows of `problem`, and would beat a pass for each row reduction.
// The dims of a row come first.
bool suits_row_strategy(const Problem& problem, const Target& target);

// In elements, for a program of a few reductions.
int64_t longest_held_row(const Target& target);

// Whether a reducing kernel would write the mapped outputs of `problem` about as well as a map.
bool maps_well_while_reducing(Problem problem);

// How many row groups should share the `rows` of each of the `kept` results of a summed output.
int64_t summing_groups(int64_t rows, int64_t length, int64_t kept, const Target& target);

}  // namespace singe
