// The one place that cuts a program into launches.
//
// A launch runs over one box of elements. It maps them, or reads them once for some reductions over
// the same dims, or holds each row of them for as many reductions along it as there are.
#pragma once

#include "apply/shapes.h"
#include "backend/backend.h"

namespace singe {

// Fills `results`, with as few launches as the kernels allow.
void launch(Backend& backend, const Application& application, const Shapes& shapes,
            c10::ArrayRef<Tensor> results);

// The same for a program that no one launch can run.
void launch_in_passes(Backend& backend, const Application& application, const Shapes& shapes,
                      c10::ArrayRef<Tensor> results);

// The same with a kernel that holds rows, for outputs that all run over `box`. False, with nothing
// done, if none can do that well, or better than the reducing kernel that `has_single_pass` offers.
bool launch_by_rows(Backend& backend, const Application& application, const Shapes& shapes,
                    const Sizes& box, c10::ArrayRef<Tensor> results, bool has_single_pass);

// The elements that a launch runs over to compute an output: those of the reduction whose shape it
// has, or else its own.
const Sizes& box_of(const Program& program, const Shapes& shapes, int output);
bool shares_one_box(const Program& program, const Shapes& shapes);

// A temporary to stand in for `result`.
inline Tensor allocate_like(const Tensor& result) {
  return allocate(shape_like(result), result.scalar_type(), result.device());
}

// What a launch over `box` asks of the planner, but for the roles of its dims.
Problem describe(const Application& application, c10::IntArrayRef box,
                 c10::ArrayRef<Tensor> results);
// The same with the roles that `reduction` gives them.
Problem describe_reducing(const Application& application, const Sizes& box, const Node& reduction,
                          c10::ArrayRef<Tensor> results);
Problem describe_inputs(const Application& application, c10::IntArrayRef box, c10::Device device);

}  // namespace singe
