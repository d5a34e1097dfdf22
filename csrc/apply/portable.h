// Programs as ATen ops, for every device but CUDA, and for Inductor to fuse.
#pragma once

#include "apply/application.h"

namespace singe {

void evaluate_portably(const Application& application, c10::ArrayRef<Tensor> results);

// ATen has almost no arithmetic for uint16, uint32 and uint64. While a program runs they are held
// in int64, the widest as its bits.
inline bool is_held_in_int64(DType dtype) { return is_in(dtype, kUnsigned) && dtype != DType::U8; }

// Orders held uint64 values as signed ones, and back.
inline Tensor flip_sign(const Tensor& bits) {
  return bits.bitwise_xor(std::numeric_limits<int64_t>::min());
}

// One operation on arguments of `dtype`.
Tensor portable_operation(Op op, DType dtype, c10::ArrayRef<Tensor> arguments);

// A reduction of held values of `dtype`, which keeps its dims. `order` is that of a norm.
Tensor portable_reduction(const Node& reduction, DType dtype, const Tensor& values, double order);

}  // namespace singe
