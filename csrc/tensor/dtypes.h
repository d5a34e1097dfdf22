// Between torch's dtypes and numbers, and those of programs.
#pragma once

#include "program/rewrites.h"
#include "tensor/torch.h"

namespace singe {

// An argument of a schema's type ScalarType, for which torch lets any integer through.
ScalarType dtype_argument(const IValue& argument);

DType dtype_of(ScalarType type);
ScalarType scalar_type_of(DType dtype);
DType default_float();

// As Python prints it, for messages.
std::string name_of(ScalarType type);

// Whether programs cannot name it, as with packed float4.
bool is_opaque(ScalarType type);

// A copy between equal dtypes moves bytes, so it takes the opaque ones too.
const Program& copy_program(ScalarType from, ScalarType to);

// `type` if all of ATen's kernels take it, and otherwise an integer of its size.
ScalarType movable_as(ScalarType type);
// The same for `gather`, which also changes the NaNs of halves.
inline ScalarType gatherable_as(ScalarType type) {
  return c10::elementSize(type) == 2 ? at::kShort : movable_as(type);
}
inline Tensor viewed_as(const Tensor& tensor, ScalarType type) {
  return tensor.scalar_type() == type ? tensor : tensor.view(type);
}

// What a tensor or a number is to promotion.
ProgramInput input_of(const IValue& operand);

// Refuses a number that `type` cannot hold, as torch does for a value to fill with.
void require_fits(const at::Scalar& number, ScalarType type, const char* argument);

// A number in `type`, repeated to fill 16 bytes.
std::array<std::byte, 16> bits_of(const at::Scalar& number, ScalarType type);
std::array<std::byte, 16> repeated(const void* element, size_t size);

}  // namespace singe
