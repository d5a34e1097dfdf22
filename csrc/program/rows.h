// Programs with `row_sum` or `row_max`, taken apart for kernels that cannot hold a row.
#pragma once

#include "program/program.h"

namespace singe {

struct Hoisted {
  // A plain reduction over the last dim, of some of the program's inputs.
  Subprogram statistic;
  // The program with that result as one more input, at the end.
  Subprogram rest;
};

// Takes out the first row reduction of `program`.
const Hoisted& hoist_row_step(const Program& program);

}  // namespace singe
