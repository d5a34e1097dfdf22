#include "apply/operand_list.h"

namespace singe {

uint64_t signature_of(c10::ArrayRef<ProgramInput> inputs) {
  uint64_t signature = static_cast<uint64_t>(default_float());
  for (const ProgramInput& input : inputs) {
    signature =
        signature << 8 | 0x80 | static_cast<int>(input.dtype) << 2 | static_cast<int>(input.kind);
  }
  return signature;
}

void OperandList::add(const IValue& operand) {
  TORCH_INTERNAL_ASSERT(inputs_.size() < kMostInputs);
  operands_.push_back(&operand);
  inputs_.push_back(input_of(operand));
}

void OperandList::add_position(int dim) {
  add_number(dim);
  inputs_.back().kind = Kind::position;
}

}  // namespace singe
