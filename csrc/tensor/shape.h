// The sizes and strides of outputs. They are symbolic, so the same code serves real and fake
// tensors.
#pragma once

#include "program/operation.h"
#include "tensor/torch.h"

namespace singe {

using Sizes = c10::SmallVector<SymInt, 6>;
using TensorRefs = c10::SmallVector<const Tensor*, 4>;

struct Shape {
  Sizes sizes, strides;
};

// Whether a condition holds, counting one that depends on data as false.
#define SINGE_KNOWN(condition) TORCH_GUARD_OR_FALSE(condition)

inline bool known_equal(const SymInt& a, const SymInt& b) {
  if (a.is_heap_allocated() || b.is_heap_allocated()) return SINGE_KNOWN(a.sym_eq(b));
  return a.as_int_unchecked() == b.as_int_unchecked();
}
// As `known_equal`, but one that depends on data becomes an assertion in the compiled graph.
inline bool must_equal(const SymInt& a, const SymInt& b) {
  return known_equal(a, b) || a.sym_eq(b).expect_true(__FILE__, __LINE__);
}
inline bool is_one(const SymInt& size) { return known_equal(size, 1); }
inline bool is_zero(const SymInt& size) { return known_equal(size, 0); }
bool same_sizes(c10::SymIntArrayRef a, c10::SymIntArrayRef b);

void require_sizes(const Tensor& tensor, c10::SymIntArrayRef sizes, const char* argument);

// For a shape that no tensor need have, such as that of broadcast operands before a reduction.
void require_countable(c10::SymIntArrayRef sizes);

// These refuse a result past 64 bits.
SymInt checked_sum(const SymInt& a, const SymInt& b);
SymInt checked_product(const SymInt& a, const SymInt& b);

Shape dense_shape(Sizes sizes, c10::MemoryFormat format = c10::MemoryFormat::Contiguous);

// Makes `sizes` what they and `other` broadcast to.
void broadcast_with(Sizes& sizes, c10::SymIntArrayRef other);

void require_rank_within_limit(int64_t rank);

// The dims that an argument names, of a tensor of `rank` dims.
DimMask mask_of(Arguments dims, int rank);

// Dense strides in the order of the operands' own, as torch gives an elementwise result.
Shape shape_following(Sizes sizes, const TensorRefs& operands, bool beside_others);

// As `torch.empty_like`.
Shape shape_like(const Tensor& tensor);

}  // namespace singe
