// The text of a program. Exported models store it, so docs/program-format.md is a contract.
#pragma once

#include "program/program.h"

namespace singe {

inline constexpr std::string_view kFormatName = "singe-program";
inline constexpr int kFormatVersion = 2;
inline constexpr std::string_view kKindNames[] = {"number", "scalar", "tensor", "iota"};

// Text that parses to an equivalent program.
std::string to_text(const Program& program);

}  // namespace singe
