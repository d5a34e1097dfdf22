// The strategies that the planner chooses among, each with a kernel of the same name. They take
// simplified problems.
#pragma once

#include <optional>

#include "plan/launch.h"
#include "plan/problem.h"

namespace singe {

Launch plan_stream(Problem& problem, const Target& target);

// Whether streaming would read an input in pieces too small for memory, where tiles would not.
bool wants_tiles(const Problem& problem);

// Nothing, if the inputs are too many for shared memory.
std::optional<Launch> plan_tiles(const Problem& problem, const Target& target);

// These order the dims themselves.
Launch plan_reduce(Problem& problem, const Target& target);
Launch plan_row(Problem& problem, const Target& target);

}  // namespace singe
