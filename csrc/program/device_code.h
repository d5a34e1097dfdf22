#pragma once

#include "program/program.h"

namespace singe {

// The CUDA C++ of a program: a struct called `name`, with `run(inputs..., outputs&...)`. It is made
// of the table's own text and of numbers, never of a caller's text. `by_rows`, it takes a thread's
// lanes of a row at once, and may hold reductions along the row.
std::string device_code(const Program& program, std::string_view name, bool by_rows);

// Whether code `by_rows` can hold this reduction.
bool combines_in_rows(const Node& reduction);

}  // namespace singe
