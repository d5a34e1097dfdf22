// The shape of a tile: a box that is long in the fast dims of every operand that matters.
#pragma once

#include "plan/problem.h"

namespace singe {

// The unit of kernels/staged.cuh. A gap no wider is cheaper to read than to skip.
inline constexpr int kGranule = 16;

// The dims that a strided operand varies along, in its own memory order.
Order memory_order(const Problem& problem, const Operand& operand);

// Whether a walk in the output's order reads `input` in short pieces that another order would join.
bool is_read_in_short_pieces(const Problem& problem, const Operand& input);

// Whether what lies beside a tile's runs of `input` is sure to be wanted by another tile.
bool reads_ahead(const Problem& problem, const Operand& input);

// The extent of a tile along each dim, for about `volume` elements.
Dims choose_box(const Problem& problem, int64_t volume);

}  // namespace singe
