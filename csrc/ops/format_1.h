// Programs of format 1, which exported graphs may hold. They are converted as they are read.
#pragma once

#include "apply/application.h"

namespace singe {

bool is_format_1(std::string_view text);

// Its inputs and outputs are right, but its dims and shapes wait for `upgrade`.
const Program& parse_format_1(std::string_view text);

// Completes the application of such a program, given the `dim` and `keepdim` of its call.
void upgrade(Application& application, const IValue& dim, bool keepdim);

}  // namespace singe
