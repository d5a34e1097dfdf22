#include "apply/portable.h"

namespace singe {
namespace {

// With the reduced dims as one last dim, in their logical order.
Tensor flattened(const Tensor& values, c10::IntArrayRef dims) {
  std::vector<int64_t> last(dims.size());
  std::iota(last.begin(), last.end(), values.dim() - dims.size());
  return values.movedim(dims, last).flatten(last[0]);
}

// Relative to the dominant magnitude, so that no power overflows.
Tensor norm(const Tensor& magnitudes, double order, c10::IntArrayRef dims) {
  if (is_zero(magnitudes.sym_numel())) return magnitudes.sum(dims);
  const Tensor peak = order > 0 ? magnitudes.amax(dims, true) : magnitudes.amin(dims, true);
  const Tensor decides = peak.eq(0).logical_or(peak.isfinite().logical_not());
  const Tensor sum = (magnitudes / at::where(decides, 1, peak)).pow(order).sum(dims, true);
  const Tensor half_root = sum.pow(0.5 / order);
  const Tensor scaled = order >= 1 ? peak * sum.pow(1 / order) : peak * half_root * half_root;
  return at::where(decides, peak, scaled).squeeze(dims);
}

Tensor combine(Op op, const Tensor& values, c10::IntArrayRef dims, double order) {
  switch (op) {
    case Op::mean: return values.mean(dims);
    case Op::prod: return flattened(values, dims).prod(-1);
    case Op::amax: return values.amax(dims);
    case Op::amin: return values.amin(dims);
    case Op::any: return at::any(values, at::OptionalIntArrayRef(dims));
    case Op::all: return at::all(values, at::OptionalIntArrayRef(dims));
    case Op::argmax: return flattened(values, dims).argmax(-1);
    case Op::argmin: return flattened(values, dims).argmin(-1);
    case Op::logsumexp: return values.logsumexp(dims);
    case Op::norm: return norm(values, order, dims);
    default: return values.sum(dims);
  }
}

}  // namespace

Tensor portable_reduction(const Node& reduction, DType dtype, const Tensor& values, double order) {
  std::vector<int64_t> dims;
  bool is_empty = false;
  for (int dim = 0; dim < values.dim(); ++dim) {
    if (!(reduction.payload >> (values.dim() - 1 - dim) & 1)) continue;
    dims.push_back(dim);
    is_empty = is_empty || is_zero(values.sym_size(dim));
  }
  const bool picks = reduction.op == Op::amax || reduction.op == Op::amin;
  const bool searches = traits(reduction.op).typing == Typing::kArgReduction;
  // Nothing reads these, but ATen would refuse them.
  if (is_empty && (picks || searches))
    return values.sum(dims, true, searches ? at::kLong : values.scalar_type());

  const bool flips = dtype == DType::U64 && (picks || searches);
  const Tensor ordered = flips ? flip_sign(values) : values;
  // To ATen no dims means all of them, so give it one to reduce.
  Tensor result = dims.empty() ? combine(reduction.op, ordered.unsqueeze(0), {0}, order)
                               : combine(reduction.op, ordered, dims, order);
  for (const int64_t dim : dims) result = result.unsqueeze(dim);
  return flips && picks ? flip_sign(result) : result;
}

}  // namespace singe
