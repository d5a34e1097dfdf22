// Reads and validates the text of a program.
#pragma once

#include "program/program.h"

namespace singe {

// Far above what `fuse` accepts, since a program's derivatives must fit too.
inline constexpr size_t kMaxInputs = 512;
inline constexpr size_t kMaxOutputs = 512;
inline constexpr size_t kMaxNodes = 1 << 16;
inline constexpr size_t kMaxTextBytes = 4 << 20;

// Throws Refusal, naming the line, for anything but a valid program within the limits.
const Program& parse_program(std::string_view text);

}  // namespace singe
