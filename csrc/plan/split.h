#pragma once

#include "plan/problem.h"

namespace singe {

// The parts of a simplified concat or pad that is better done in several launches, or none.
//
// Where tiles cannot take the whole, a large transposed piece, or the inside of a transposed pad,
// becomes a copy of its own. Pieces that outgrow a kernel's parameters are divided too.
std::vector<Problem> split(const Problem& problem);

}  // namespace singe
