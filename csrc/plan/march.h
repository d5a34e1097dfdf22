// The strategy of kernels/march.cuh.
#pragma once

#include <optional>

#include "plan/launch.h"
#include "plan/problem.h"

namespace singe {

// Nothing, unless a simplified problem is a large copy that would otherwise locate each element.
std::optional<Launch> plan_march(const Problem& problem, const Target& target);

}  // namespace singe
