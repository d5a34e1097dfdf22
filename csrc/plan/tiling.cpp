#include "plan/tiling.h"

namespace singe {

Problem as_strided(Problem problem) {
  Operand& input = problem.operands[0];
  if (input.layout == Layout::kConcatenated) {
    input.view = *std::ranges::max_element(input.pieces, {}, &View::extent);
    // The next step from a piece one element thick is in another tensor.
    if (input.view.extent == 1) {
      const int dim = problem.dim_with(Role::kConcatenated);
      input.view.strides[dim] = std::ranges::max(input.view.strides) + problem.elements();
    }
    input.pieces.clear();
  }
  if (input.layout == Layout::kConcatenated || input.layout == Layout::kPadded) {
    input.layout = Layout::kStrided;
  }
  return problem;
}

}  // namespace singe
