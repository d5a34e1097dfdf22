// Operands that lie across the rows of a problem, which run along its first dim. A strategy without
// tiles reads them well only if neighbouring threads take neighbouring rows.
#pragma once

#include "plan/problem.h"

namespace singe {

// Whether an element is nearer to one of another row than to the next of its own.
bool is_transposed(const Problem& problem, const Operand& operand);

// The first of `operands` that does, and is not left to the caches.
const Operand* find_transposed(const Problem& problem, std::span<const Operand> operands);

// How many rows of such an operand may share `bytes` of memory.
int64_t rows_within(int bytes, const Operand& transposed);

}  // namespace singe
