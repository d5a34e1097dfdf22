#include "tensor/operands.h"

#include "tensor/errors.h"

namespace singe {
namespace {

thread_local std::vector<Operand> spare_operands;

}  // namespace

uintptr_t address_of(const Tensor& tensor) {
  const uintptr_t base =
      tensor.is_meta() ? 0 : reinterpret_cast<uintptr_t>(tensor.storage().data());
  return base + tensor.storage_offset() * tensor.element_size();
}

View view_of(const Tensor& tensor, int rank) {
  const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t element = tensor.element_size(), stored = tensor.storage().nbytes();
  View view;
  view.address = address_of(tensor);
  view.end = view.address - tensor.storage_offset() * element + stored;
  int64_t last = 0;
  for (int dim = sizes.size(); dim-- > 0;) {
    view.strides.push_back(sizes[dim] == 1 ? 0 : strides[dim]);
    last += (sizes[dim] - 1) * strides[dim];
  }
  while (view.strides.size() < rank) view.strides.push_back(0);
  // Either would end in a fault on the GPU, which no later call recovers from.
  SINGE_REQUIRE(tensor.numel() == 0 || view.address + (last + 1) * element <= view.end,
                "a tensor of shape ", sizes, " lies outside its storage of ", stored,
                " bytes, which may have been freed");
  SINGE_REQUIRE(view.address % element == 0, "expected data aligned to its element size of ",
                element, " bytes, but it is off by ", view.address % element);
  return view;
}

Operand operand_of(const Tensor& tensor, DType dtype, int rank) {
  Operand operand(dtype);
  operand.view = view_of(tensor, rank);
  return operand;
}

Problem problem_over(const Program& program, c10::IntArrayRef sizes) {
  Problem problem;  // with braces, the compiler would clear all its unused dims
  problem.program = &program;
  problem.operands = std::move(spare_operands);
  for (int dim = sizes.size(); dim-- > 0;) problem.dims.push_back({sizes[dim]});
  problem.operands.reserve(program.inputs.size() + program.outputs.size());
  return problem;
}

void recycle(Problem&& problem) {
  spare_operands = std::move(problem.operands);
  spare_operands.clear();
}

}  // namespace singe
