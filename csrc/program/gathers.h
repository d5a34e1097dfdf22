// The programs that gathers and their gradients need.
#pragma once

#include "program/builder.h"
#include "program/rewrites.h"

namespace singe {

void require_index_dtype(DType dtype);

// Where `index` points in a dim of `length`, as int64.
Value position_of(Value index, Value length, bool wraps);

// The program that a kernel runs, to which a gather is a layout. After the inputs that `sources`
// lists, it has two for each gather: the gathered values, and the index, which no node reads.
const Subprogram& with_gathers_as_inputs(const Program& program);

// The row of a table that each index picks, or -1 if it is out of range. Rows are numbered over the
// table's `dims`, among which is the indexed `dim`. After the index it takes the table's size along
// each of `dims`, the last first: once for `dim`, and twice for any other.
const Program& row_numbering(DType index, DType number, DimMask dims, DimMask dim, bool wraps);

// A term times its weight, rounded to `total` as if it had been stored, and widened again.
const Program& weighted_term(DType term, DType weight, DType total);

}  // namespace singe
