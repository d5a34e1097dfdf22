// The one place that cuts a program into launches.
//
// A launch runs over one box of elements. It maps them, or reduces them once and finishes that
// reduction, or holds each row of them for as many reductions along it as there are.
#pragma once

#include "apply/shapes.h"
#include "backend/backend.h"

namespace singe {

// Fills `results`, with as few launches as the kernels allow.
void launch(Backend& backend, const Application& application, const Shapes& shapes,
            c10::ArrayRef<Tensor> results);

// The same with a kernel that holds rows, for outputs that all run over `box`. False, with nothing
// done, if none can do that well.
bool launch_by_rows(Backend& backend, const Application& application, const Shapes& shapes,
                    const Sizes& box, c10::ArrayRef<Tensor> results);

// A temporary to stand in for `result`.
inline Tensor allocate_like(const Tensor& result) {
  return allocate(shape_like(result), result.scalar_type(), result.device());
}

// What a launch over `box` asks of the planner, but for the roles of its dims.
Problem describe(const Application& application, c10::IntArrayRef box,
                 c10::ArrayRef<Tensor> results);
Problem describe_inputs(const Application& application, c10::IntArrayRef box, c10::Device device);

}  // namespace singe
