#pragma once

#include "program/program.h"

namespace singe {

// The CUDA C++ of a program: a struct called `name`, with `run(inputs..., outputs&...)`. It is made
// of the table's own text and of numbers, never of a caller's text. `by_rows`, it takes a thread's
// lanes of a row at once, and may hold reductions along the row.
std::string device_code(const Program& program, std::string_view name, bool by_rows);

// Whether code `by_rows` can hold this reduction of `program`.
bool combines_in_rows(const Program& program, const Node& reduction);

// The combiner of kernels/ for a reduction. Only that of a norm depends on `order`.
std::string_view combiner_name(Op op, double order);

// The size of its state, for values of `dtype`.
int state_bytes(Op op, DType dtype, bool wide_index);

// The size of a cell of shared memory that holds the state of any of a program's reductions.
int row_cell_bytes(const Program& program);

}  // namespace singe
