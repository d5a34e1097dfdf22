// Tensors, as the planner sees them.
#pragma once

#include "plan/problem.h"
#include "tensor/torch.h"

namespace singe {

// For a meta tensor, as if its storage began at 0.
uintptr_t address_of(const Tensor& tensor);

// A tensor over the dims of a problem that has `rank` of them, the last first, broadcasting.
View view_of(const Tensor& tensor, int rank);
Operand operand_of(const Tensor& tensor, DType dtype, int rank);
Problem problem_over(const Program& program, c10::IntArrayRef sizes);

// Leaves a solved problem's memory to the thread's next, so that a call allocates none.
void recycle(Problem&& problem);

}  // namespace singe
