#include "tensor/shape.h"

#include "plan/per_dim.h"
#include "tensor/errors.h"

namespace singe {
namespace {

using DimOrder = c10::SmallVector<int, 6>;  // fastest first

DimOrder row_major(int rank) {
  DimOrder order;
  for (int dim = rank; dim-- > 0;) order.push_back(dim);
  return order;
}

Shape shape_in_order(Sizes sizes, const DimOrder& order) {
  Shape shape = {std::move(sizes), Sizes(order.size())};
  SymInt stride = 1;
  for (const int dim : order) {
    shape.strides[dim] = stride;
    const SymInt& size = shape.sizes[dim];
    stride = checked_product(stride, size.is_heap_allocated() || size == 0 ? size.max(1) : size);
  }
  return shape;
}

SymInt broadcast_stride(const Tensor& tensor, const Sizes& sizes, int dim) {
  const int own = dim - (std::ssize(sizes) - tensor.dim());
  if (own < 0 || (is_one(tensor.sym_size(own)) && !is_one(sizes[dim]))) return 0;
  return tensor.sym_stride(own);
}

// Positive if `later` should be the faster dim, by the first operand that has an opinion.
int compare_dims(const Sizes& sizes, const TensorRefs& operands, int earlier, int later) {
  for (const Tensor* operand : operands) {
    const SymInt a = broadcast_stride(*operand, sizes, earlier);
    const SymInt b = broadcast_stride(*operand, sizes, later);
    if (is_zero(a) || is_zero(b)) continue;
    if (SINGE_KNOWN(a.sym_lt(b))) return -1;
    if (SINGE_KNOWN(a.sym_gt(b)) || SINGE_KNOWN(sizes[earlier].sym_gt(sizes[later]))) return 1;
  }
  return 0;
}

// The comparison is partial, so the result depends on the algorithm: this is torch's.
DimOrder order_of(const Sizes& sizes, const TensorRefs& operands) {
  DimOrder order = row_major(sizes.size());
  for (int next = 1; next < std::ssize(order); ++next) {
    for (int moving = next, other = next - 1; other >= 0; --other) {
      const int verdict = compare_dims(sizes, operands, order[other], order[moving]);
      if (verdict < 0) break;
      if (verdict > 0) std::swap(order[other], order[std::exchange(moving, other)]);
    }
  }
  return order;
}

}  // namespace

bool same_sizes(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  return std::ranges::equal(a, b, known_equal);
}

void require_sizes(const Tensor& tensor, c10::SymIntArrayRef sizes, const char* argument) {
  SINGE_REQUIRE(std::ranges::equal(tensor.sym_sizes(), sizes, must_equal), "expected ", argument,
                " of shape ", sizes, ", but got ", tensor.sym_sizes());
}

void require_countable(c10::SymIntArrayRef sizes) {
  // Far more than any memory holds, and few enough that no count of bytes overflows.
  constexpr double kMostElements = 0x1p56;
  double elements = 1;
  for (const SymInt& size : sizes)
    elements *= std::max<int64_t>(size.maybe_as_int().value_or(1), 1);
  SINGE_REQUIRE(elements <= kMostElements, "expected at most 2^56 elements, but got shape ", sizes);
}

SymInt checked_sum(const SymInt& a, const SymInt& b) {
  if (a.is_heap_allocated() || b.is_heap_allocated()) return a + b;
  int64_t sum;
  SINGE_REQUIRE(!__builtin_add_overflow(a.as_int_unchecked(), b.as_int_unchecked(), &sum),
                "the size of the result overflows: ", a, " + ", b);
  return sum;
}

SymInt checked_product(const SymInt& a, const SymInt& b) {
  if (a.is_heap_allocated() || b.is_heap_allocated()) return a * b;
  int64_t product;
  SINGE_REQUIRE(!__builtin_mul_overflow(a.as_int_unchecked(), b.as_int_unchecked(), &product),
                "the size of the result overflows: ", a, " * ", b);
  return product;
}

Shape dense_shape(Sizes sizes, c10::MemoryFormat format) {
  DimOrder order = row_major(sizes.size());
  if (format != c10::MemoryFormat::Contiguous) {
    std::rotate(order.begin(), order.end() - 2, order.end() - 1);  // channels become the fastest
  }
  return shape_in_order(std::move(sizes), order);
}

void broadcast_with(Sizes& sizes, c10::SymIntArrayRef other) {
  if (sizes.empty()) return sizes.append(other.begin(), other.end());
  if (other.size() > sizes.size()) sizes.insert(sizes.begin(), other.size() - sizes.size(), 1);
  for (size_t dim = 0, at = sizes.size() - other.size(); dim < other.size(); ++dim, ++at) {
    if (is_one(sizes[at])) {
      sizes[at] = other[dim];
    } else if (!is_one(other[dim])) {
      SINGE_REQUIRE(must_equal(sizes[at], other[dim]),
                    "expected operands that broadcast, but got size ", sizes[at], " and size ",
                    other[dim], " at dim ", at, ", in an operand of shape ", other);
    }
  }
}

void require_rank_within_limit(int64_t rank) {
  SINGE_REQUIRE(rank <= kMaxRank, "expected at most ", kMaxRank, " dims, but got ", rank);
}

DimMask mask_of(Arguments dims, int rank) {
  require_rank_within_limit(rank);
  DimMask mask = 0;
  for (const IValue& dim : dims) {
    const int wrapped = wrap_dim(dim.toInt(), rank, "dim");
    const DimMask bit = DimMask(1) << (std::max(rank, 1) - 1 - wrapped);
    SINGE_REQUIRE(!(mask & bit), "expected each dim once, but got dim ", wrapped, " twice");
    mask |= bit;
  }
  return mask & last_dims(rank);
}

Shape shape_following(Sizes sizes, const TensorRefs& operands, bool beside_others) {
  const auto all = [&](auto holds) { return std::ranges::all_of(operands, holds); };
  if (sizes.size() <= 1) return dense_shape(std::move(sizes));
  // torch's short cuts. They matter for the strides of dims of size 1.
  if (!beside_others && all([&](const Tensor* t) { return same_sizes(t->sym_sizes(), sizes); })) {
    for (const auto format : {c10::MemoryFormat::Contiguous, c10::MemoryFormat::ChannelsLast}) {
      if (all([&](const Tensor* t) { return t->is_contiguous_or_false(format); })) {
        return dense_shape(std::move(sizes), format);
      }
    }
    const c10::SymIntArrayRef strides = operands[0]->sym_strides();
    if (all([&](const Tensor* t) { return same_sizes(t->sym_strides(), strides); })) {
      return shape_like(*operands[0]);
    }
  }
  const DimOrder order = order_of(sizes, operands);
  return shape_in_order(std::move(sizes), order);
}

Shape shape_like(const Tensor& tensor) {
  Sizes sizes(tensor.sym_sizes());
  if (tensor.is_non_overlapping_and_dense()) return {std::move(sizes), Sizes(tensor.sym_strides())};
  const DimOrder order = order_of(sizes, {&tensor});
  return shape_in_order(std::move(sizes), order);
}

}  // namespace singe
