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

Value normalized(Value x, Value eps) {
  return x * apply(Op::rsqrt, reduce(Op::mean, x * x, kLastDim) + eps);
}

// `rest` is eps, and then perhaps a weight and its offset.
void output_normalized(Value x, Values rest) {
  Value y = normalized(widened(x), rest[0]);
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

// The maximum only keeps the exponentials in range.
Value below_maximum(Value x, DimMask dims) {
  return x - apply(Op::detach, reduce(Op::amax, x, dims));
}

Value softmax_of(Value scores, DimMask dims, DType dtype) {
  const Value term = apply(Op::exp, below_maximum(scores, dims));
  const Value total = reduce(Op::sum, term, dims);
  // One division a row is exact enough for a result that is rounded to a half.
  return size_of(dtype) < 4 ? term * apply(Op::reciprocal, total) : term / total;
}

Value log_softmax_of(Value scores, DimMask dims, DType) {
  const Value shifted = below_maximum(scores, dims);
  return shifted - apply(Op::log, reduce(Op::sum, apply(Op::exp, shifted), dims));
}

// The inputs are x and eps, then perhaps a weight, then perhaps a bias.
template <bool kWeighted, bool kBiased>
void build_layer_norm(Builder& builder, Values x) {
  const Value centred = widened(x[0]) - reduce(Op::mean, widened(x[0]), kLastDim);
  Value y = normalized(centred, x[1]);
  if (kWeighted) y = y * widened(x[2]);
  if (kBiased) y = y + widened(x.back());
  builder.output(builder.cast(y, x[0].dtype));
}

// The inputs are x and scale, then perhaps a mask, then perhaps the three of a causal mask.
template <bool kMasked, bool kCausal>
void build_masked_softmax(Builder& builder, Values x) {
  constexpr double kHidden = -std::numeric_limits<double>::infinity();
  Value score = widened(x[0]) * x[1];
  if (kMasked)
    score = is_in(x[2].dtype, kFloat) ? score + widened(x[2]) : where(x[2], kHidden, score);
  if (kCausal) {
    const Values causal = x.last(3);
    score = where(causal[0] > causal[1] + causal[2], kHidden, score);
  }
  builder.output(builder.cast(softmax_of(score, kLastDim, x[0].dtype), x[0].dtype));
}

void require_floats(const Tensor& tensor, const char* argument) {
  SINGE_REQUIRE_AS(Unsupported, is_in(dtype_of(tensor.scalar_type()), kFloat),
                   "expected a floating-point ", argument, ", but got ",
                   name_of(tensor.scalar_type()));
}

void add_rows(OperandList& list, const IValue& x) {
  require_floats(x.toTensor(), "x");
  SINGE_REQUIRE(x.toTensor().dim() > 0, "expected x to have a last dim, but it is 0-d");
  list.add(x);
}

// Returns whether it was given.
bool add_parameter(OperandList& list, const IValue& parameter, const IValue& x, const char* name) {
  if (parameter.isNone()) return false;
  require_floats(parameter.toTensor(), name);
  require_sizes(parameter.toTensor(), {x.toTensor().sym_size(-1)}, name);
  list.add(parameter);
  return true;
}

// `options` is `weight, eps, weight_offset`.
void add_rms_options(OperandList& list, const IValue& x, Arguments options) {
  list.add(options[1]);
  if (add_parameter(list, options[0], x, "weight")) list.add(options[2]);
}

Application rms_norm(Arguments arguments, const Tensor*) {
  OperandList list;
  add_rows(list, arguments[0]);
  add_rms_options(list, arguments[0], arguments.slice(1));
  return list.applying(build_rms_norm);
}

Application add_rms_norm(Arguments arguments, const Tensor*) {
  OperandList list;
  const Tensor &x = arguments[0].toTensor(), &residual = arguments[1].toTensor();
  require_floats(residual, "residual");
  require_sizes(residual, x.sym_sizes(), "residual");
  add_rows(list, arguments[0]);
  list.add(arguments[1]);
  add_rms_options(list, arguments[0], arguments.slice(2));
  return list.applying(build_add_rms_norm);
}

Application layer_norm(Arguments arguments, const Tensor*) {
  OperandList list;
  add_rows(list, arguments[0]);
  list.add(arguments[3]);
  const bool weighted = add_parameter(list, arguments[1], arguments[0], "weight");
  const bool biased = add_parameter(list, arguments[2], arguments[0], "bias");
  constexpr OperandList::Build kBuilds[2][2] = {
      {build_layer_norm<false, false>, build_layer_norm<false, true>},
      {build_layer_norm<true, false>, build_layer_norm<true, true>}};
  return list.applying(kBuilds[weighted][biased]);
}

// The arguments are `x, dim, dtype`. As in torch, `x` is converted to that dtype first.
template <Value kFormula(Value, DimMask, DType)>
Application softmax(Arguments arguments, const Tensor*) {
  const Tensor& x = arguments[0].toTensor();
  require_rank_within_limit(x.dim());
  const DimMask dim = mask_of(arguments[1], x.dim());
  if (arguments[2].isNone()) require_floats(x, "x");
  const DType dtype =
      dtype_of(arguments[2].isNone() ? x.scalar_type() : dtype_argument(arguments[2]));
  SINGE_REQUIRE_AS(Unsupported, is_in(dtype, kFloat), "expected a floating-point dtype, but got ",
                   name_of(scalar_type_of(dtype)));
  const auto build = [&](Builder& builder, Values inputs) {
    builder.output(
        builder.cast(kFormula(widened(builder.cast(inputs[0], dtype)), dim, dtype), dtype));
  };
  return {&built_once(std::pair(dim, dtype), input_of(arguments[0]), build),
          {&arguments[0]},
          Strides::kContiguous};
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
      {build_masked_softmax<false, false>, build_masked_softmax<false, true>},
      {build_masked_softmax<true, false>, build_masked_softmax<true, true>}};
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
  registry.define_with_out(
      program_op("layer_norm", "",
                 "Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-05", layer_norm));
  const std::string along = "Tensor x, int dim=-1, *, ScalarType? dtype=None";
  registry.define_with_out(program_op("softmax", "", along, softmax<softmax_of>));
  registry.define_with_out(program_op("log_softmax", "", along, softmax<log_softmax_of>));
}

}  // namespace singe
