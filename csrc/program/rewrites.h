// Programs that are made from other programs, each once.
#pragma once

#include "program/program.h"

namespace singe {

// A program that reads some of a list of arguments: its input `i` is argument `sources[i]`.
struct Subprogram {
  const Program* program;
  std::vector<int> sources;
};

// The same program, less the inputs that it does not read.
Subprogram without_unused_inputs(const Program& program);

// The same `part`, with the arguments from `first` to before `last` as its first inputs.
Subprogram led_by(Subprogram part, int first, int last);

// The part of `program` that computes `outputs`.
const Subprogram& select(const Program& program, const std::vector<int>& outputs);

// The same program, less all that only gives values their shapes. A launch knows those already.
const Subprogram& without_expands(const Program& program);

struct Hoisted {
  Subprogram values;  // those nodes alone
  Subprogram rest;    // the program, with their results as more arguments at the end
};

const Hoisted& hoist(const Program& program, const std::vector<NodeId>& nodes);

// `program` with the terms of a sum in the place of each output that finishes it, for the `sums`
// among its reductions.
const Program& with_terms_as_outputs(const Program& program, const std::vector<int>& sums);

// The dtype in which a reduction combines values. A register holds 32 bits, and narrower integers
// would be cut to size after every step.
inline DType in_register(DType dtype) { return size_of(dtype) < 4 ? DType::I32 : dtype; }

// Gives a program that is not yet interned one more output: the value of `node`, in `dtype`.
void add_output(Program& program, NodeId node, DType dtype);

// `program`, with its only output converted to `dtype`.
const Program& converted(const Program& program, DType dtype);

// The program that converts one tensor, or copies it if the dtypes are equal.
const Program& conversion(DType from, DType to);

}  // namespace singe
