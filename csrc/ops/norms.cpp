// The ops that reduce each row and then use the result. They are programs like any other, so their
// derivatives, their decompositions and their rules for vmap and DTensor come for free.
#include "apply/operand_list.h"
#include "program/algebra.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

using namespace algebra;
using Values = std::span<const Value>;

constexpr DimMask kLastDim = 0b01, kDimBeforeLast = 0b10;

Value widened(Value x) { return x.builder->cast(x, computed(x.dtype)); }

// `rest` is eps, and then perhaps a weight and its offset.
void output_normalized(Value x, Values rest) {
  const Value wide = widened(x);
  Value y = wide * apply(Op::rsqrt, reduce(Op::mean, wide * wide, kLastDim) + rest[0]);
  if (rest.size() > 1) y = y * (widened(rest[1]) + rest[2]);
  x.builder->output(x.builder->cast(y, x.dtype));
}

void build_rms_norm(Builder&, Values x) { output_normalized(x[0], x.subspan(1)); }

// It is the rounded sum that is normalised, as when the two steps are apart.
void build_add_rms_norm(Builder& builder, Values x) {
  const Value exact = x[0] + x[1], sum = builder.cast(exact, exact.dtype);
  output_normalized(sum, x.subspan(2));
  builder.output(sum);
}

// The inputs are x and scale, then perhaps a mask, then perhaps the three of a causal mask.
template <bool kMasked, bool kCausal>
void build_softmax(Builder& builder, Values x) {
  constexpr double kHidden = -std::numeric_limits<double>::infinity();
  Value score = widened(x[0]) * x[1];
  if (kMasked)
    score = is_in(x[2].dtype, kFloat) ? score + widened(x[2]) : where(x[2], kHidden, score);
  if (kCausal) {
    const Values causal = x.last(3);
    score = where(causal[0] > causal[1] + causal[2], kHidden, score);
  }
  // The maximum only keeps the exponentials in range.
  const Value term = apply(Op::exp, score - apply(Op::detach, reduce(Op::amax, score, kLastDim)));
  const Value total = reduce(Op::sum, term, kLastDim);
  // One division a row is exact enough for a result that is rounded to a half.
  const Value share = size_of(x[0].dtype) < 4 ? term * apply(Op::reciprocal, total) : term / total;
  builder.output(builder.cast(share, x[0].dtype));
}

void require_floats(const Tensor& tensor, const char* argument) {
  SINGE_REQUIRE_AS(Unsupported, is_in(dtype_of(tensor.scalar_type()), kFloat),
                   "expected a floating-point ", argument, ", but got ",
                   name_of(tensor.scalar_type()));
}

// `options` is `weight, eps, weight_offset`.
void add_norm_operands(OperandList& list, const Tensor& x, Arguments options) {
  require_floats(x, "x");
  SINGE_REQUIRE(x.dim() > 0, "expected x to have a last dim, but it is 0-d");
  list.add(options[1]);
  if (options[0].isNone()) return;
  const Tensor& weight = options[0].toTensor();
  require_floats(weight, "weight");
  require_sizes(weight, {x.sym_size(-1)}, "weight");
  list.add(options[0]);
  list.add(options[2]);
}

Application rms_norm(Arguments arguments, const Tensor*) {
  OperandList list;
  list.add(arguments[0]);
  add_norm_operands(list, arguments[0].toTensor(), arguments.slice(1));
  return list.applying(build_rms_norm);
}

Application add_rms_norm(Arguments arguments, const Tensor*) {
  OperandList list;
  const Tensor &x = arguments[0].toTensor(), &residual = arguments[1].toTensor();
  require_floats(residual, "residual");
  require_sizes(residual, x.sym_sizes(), "residual");
  list.add(arguments[0]);
  list.add(arguments[1]);
  add_norm_operands(list, x, arguments.slice(2));
  return list.applying(build_add_rms_norm);
}

Application masked_softmax(Arguments arguments, const Tensor*) {
  OperandList list;
  const Tensor& x = arguments[0].toTensor();
  require_floats(x, "x");
  list.add(arguments[0]);
  list.add(arguments[2]);
  if (!arguments[1].isNone()) {
    const Tensor& mask = arguments[1].toTensor();
    const DType dtype = dtype_of(mask.scalar_type());
    SINGE_REQUIRE(is_in(dtype, kBool | kFloat) || dtype == DType::U8,
                  "expected a mask of bool, uint8 or floats, but got ",
                  name_of(mask.scalar_type()));
    list.add(arguments[1]);
  }
  if (arguments[3].toBool()) {
    Sizes sizes(x.sym_sizes());
    if (arguments[1].isTensor()) broadcast_with(sizes, arguments[1].toTensor().sym_sizes());
    SINGE_REQUIRE(sizes.size() >= 2,
                  "expected x of shape [..., queries, keys] for causal, but got ", x.sym_sizes());
    const SymInt &keys = sizes.back(), &queries = sizes[sizes.size() - 2];
    list.add_iota(kLastDim, keys);
    list.add_iota(kDimBeforeLast, queries);
    list.add_number(keys - queries);
  }
  constexpr OperandList::Build kBuilds[2][2] = {
      {build_softmax<false, false>, build_softmax<false, true>},
      {build_softmax<true, false>, build_softmax<true, true>}};
  return list.applying(kBuilds[!arguments[1].isNone()][arguments[3].toBool()]);
}

}  // namespace

void define_norms(Registry& registry) {
  const std::string options = "Tensor? weight, float eps=1e-06, float weight_offset=0.0";
  registry.define_with_out(program_op("rms_norm", "", "Tensor x, " + options, rms_norm));
  registry.define(program_op("add_rms_norm", "", "Tensor x, Tensor residual, " + options,
                             add_rms_norm, "(Tensor, Tensor)"));
  registry.define_with_out(program_op(
      "masked_softmax", "", "Tensor x, Tensor? mask=None, float scale=1.0, bool causal=False",
      masked_softmax));
}

}  // namespace singe
