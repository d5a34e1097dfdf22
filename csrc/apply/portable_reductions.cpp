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

Tensor combine(const ProgramOutput& output, const Tensor& values, c10::IntArrayRef dims) {
  switch (output.combiner) {
    case Combiner::mean: return values.mean(dims);
    case Combiner::prod: return flattened(values, dims).prod(-1);
    case Combiner::amax: return values.amax(dims);
    case Combiner::amin: return values.amin(dims);
    case Combiner::any: return at::any(values, at::OptionalIntArrayRef(dims));
    case Combiner::all: return at::all(values, at::OptionalIntArrayRef(dims));
    case Combiner::argmax: return flattened(values, dims).argmax(-1);
    case Combiner::argmin: return flattened(values, dims).argmin(-1);
    case Combiner::logsumexp: return values.logsumexp(dims);
    case Combiner::norm: return norm(values, output.order, dims);
    default: return values.sum(dims);
  }
}

}  // namespace

Tensor portable_reduction(const ProgramOutput& output, DType dtype, const Tensor& values,
                          const Reducing& reducing) {
  const DimSet reduced = reducing.of_rank(values.dim());
  std::vector<int64_t> dims;
  for (int dim = 0; dim < values.dim(); ++dim) {
    if (reduced[dim]) dims.push_back(dim);
  }
  const bool picks = output.combiner == Combiner::amax || output.combiner == Combiner::amin;
  const bool flips = dtype == DType::U64 && (picks || finds_position(output.combiner));
  const Tensor ordered = flips ? flip_sign(values) : values;
  // To ATen no dims means all of them, so give it one to reduce.
  Tensor result =
      dims.empty() ? combine(output, ordered.unsqueeze(0), {0}) : combine(output, ordered, dims);
  for (size_t index = 0; reducing.keepdim && index < dims.size(); ++index)
    result = result.unsqueeze(dims[index]);
  return flips && picks ? flip_sign(result) : result;
}

}  // namespace singe
