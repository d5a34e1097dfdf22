#include "plan/transposed.h"

namespace singe {

bool is_transposed(const Problem& problem, const Operand& operand) {
  const Dims& strides = operand.view.strides;
  for (int dim = 1; operand.moves_packs() && dim < problem.rank(); ++dim) {
    const bool leaves_row = problem.dims[dim].role != Role::kRow && problem.dims[dim].size > 1;
    if (leaves_row && strides[dim] > 0 && strides[dim] < strides[0]) return true;
  }
  return false;
}

const Operand* find_transposed(const Problem& problem, std::span<const Operand> operands) {
  const auto found = std::ranges::find_if(operands, [&](const Operand& operand) {
    return is_transposed(problem, operand) && !is_left_to_caches(problem, operand);
  });
  return found == operands.end() ? nullptr : &*found;
}

int64_t rows_within(int bytes, const Operand& transposed) {
  return std::min<int64_t>(bytes / size_of(transposed.dtype), transposed.view.strides[0]);
}

}  // namespace singe
