#include "apply/operand_list.h"

namespace singe {

uint64_t key_of(c10::ArrayRef<ProgramInput> inputs) {
  uint64_t key = static_cast<uint64_t>(default_float());
  for (const ProgramInput& input : inputs) {
    key = key << 8 | 0x80 | static_cast<int>(input.dtype) << 2 | static_cast<int>(input.kind);
  }
  return key;
}

void OperandList::add(const IValue& operand) {
  TORCH_INTERNAL_ASSERT(inputs_.size() < kMostInputs);
  application_.operands.push_back(&operand);
  inputs_.push_back(input_of(operand));
}

void OperandList::add_number(const SymInt& number) {
  add(application_.own_numbers.emplace_front(number));
}

void OperandList::add_iota(DimMask dim, const SymInt& length) {
  add_number(length);
  inputs_.back() = {DType::I64, Kind::iota, dim};
}

}  // namespace singe
