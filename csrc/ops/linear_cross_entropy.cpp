// The op of a head and its loss: its arguments and its derivative.
//
// The logits of a chunk are gone by the backward pass. So `_linear_cross_entropy` also computes the
// gradients, up to a factor, and the backward pass only scales them: three matmuls in all. A loss
// for each token has no common factor, and its backward pass computes the logits again.
#include "backend/backend.h"
#include "ops/chunked_head.h"
#include "program/algebra.h"

namespace singe {
namespace {

using namespace algebra;
using enum Head::Parameter;
using Mask = Head::Mask;

// The results of `_linear_cross_entropy`. The gradients that are wanted follow in their order.
enum Result { kLoss, kFactor, kGradients };

// Only `_linear_cross_entropy` has these arguments, which follow the others.
constexpr size_t kChunkArgument = 9, kUpstreamArgument = 10, kMaskArgument = 11;

Tensor optional(const IValue& value) { return value.isNone() ? Tensor() : value.toTensor(); }

Head head_of(Arguments arguments) {
  Head head = {.input = arguments[0].toTensor(),
               .weight = arguments[1].toTensor(),
               .target = arguments[2].toTensor(),
               .bias = optional(arguments[3]),
               .class_weight = optional(arguments[4]),
               .options = {arguments[6], arguments[5], arguments[7], arguments[8]}};
  if (arguments.size() <= kChunkArgument) return head;
  head.chunk = arguments[kChunkArgument].toOptional<int64_t>();
  SINGE_REQUIRE(head.chunk.value_or(1) > 0, "expected a positive chunk, but got ", *head.chunk);
  head.upstream = optional(arguments[kUpstreamArgument]);
  const Arguments flags = arguments[kMaskArgument].toListRef();
  SINGE_REQUIRE(flags.size() == kParameters, "expected 3 flags, but got ", flags.size());
  std::ranges::transform(flags, head.wanted.begin(), [](const IValue& x) { return x.toBool(); });
  return head;
}

void check(const Head& head) {
  const auto& [input, weight, target, bias, class_weight, options, chunk, upstream, wanted] = head;
  SINGE_REQUIRE(input.dim() > 0, "expected input to have a last dim, but it is 0-d");
  SINGE_REQUIRE(weight.dim() == 2, "expected a linear_weight of shape [classes, hidden], but got ",
                weight.sym_sizes());
  const SymInt classes = weight.sym_size(0);
  require_sizes(weight, {classes, input.sym_size(-1)}, "linear_weight");
  check_loss(input, target, class_weight, input.sym_sizes().slice(0, input.dim() - 1), classes);
  if (bias.defined()) require_sizes(bias, {classes}, "linear_bias");
  for (const auto& [name, tensor] :
       {std::pair("linear_weight", &weight), std::pair("linear_bias", &bias)}) {
    if (!tensor->defined()) continue;
    common_device({&input, tensor});
    SINGE_REQUIRE(tensor->scalar_type() == input.scalar_type(), "expected ", name, " of ",
                  name_of(input.scalar_type()), " like input, but got ",
                  name_of(tensor->scalar_type()));
  }
  if (upstream.defined()) require_sizes(upstream, target.sym_sizes(), "upstream");
  SINGE_REQUIRE(!wanted[kBias] || bias.defined(), "expected a linear_bias to differentiate");
}

void run_head(Call& call) {
  const Head head = head_of(call.arguments);
  check(head);
  const ScalarType dtype = loss_dtype(head.input.scalar_type());
  const auto result = [&](c10::SymIntArrayRef sizes, ScalarType type) {
    return call.result(dense_shape(Sizes(sizes)), type, head.input.device(), {{}});
  };
  const bool reduces = head.options.reduction != Reduction::kNone;
  const Tensor loss = result(reduces ? c10::SymIntArrayRef() : head.target.sym_sizes(), dtype);
  const Tensor factor = call.arguments.size() > kChunkArgument ? result({}, dtype) : Tensor();
  Tensors gradients(kParameters);
  for (int which = 0; which < kParameters; ++which) {
    if (!head.wanted[which]) continue;
    const bool is_narrow = which == kWeight && has_bfloat16_gradient(head);
    gradients[which] = result(head.parameter(which).sym_sizes(), is_narrow ? at::kBFloat16 : dtype);
  }
  const auto fill = [&](auto&...) { compute_in_chunks(head, loss, factor, gradients); };
  solve_or_decompose(head.input.device(), fill, fill);
}

// The arguments of `_linear_cross_entropy`, from those of either op.
Tensors call_with_gradients(torch::jit::Stack arguments, IValue upstream, Mask wanted) {
  arguments.resize(kUpstreamArgument);
  arguments.insert(arguments.end(), {std::move(upstream), wanted});
  return call_op("_linear_cross_entropy", std::move(arguments));
}

Tensor scaled(const Tensor& gradient, const Tensor& factor, const Tensor& upstream,
              ScalarType type) {
  const DType dtype = dtype_of(type);
  const auto build = [dtype](Builder& builder, Input gradient, Input factor, Input upstream) {
    const Value scale = upstream ? factor * upstream : factor;
    const Value wide = builder.cast(gradient, factor.dtype);
    // Ignored targets give zero under any scale. A sum divided by a count of none has infinity.
    builder.output(builder.cast(where(equal(wide, 0), 0.0, wide * scale), dtype));
  };
  return call_program(formula({gradient, factor, upstream}, build, int(dtype)))[0];
}

// The results after the loss are what its gradient is made of, so only a derivative of that
// gradient reaches them.
void require_first_order(const Tensors& gradients) {
  SINGE_REQUIRE_AS(Unsupported,
                   std::ranges::none_of(std::span(gradients).subspan(kFactor), &Tensor::defined),
                   "this op has no second derivative");
}

Tensors refuse_forward_mode(const Tensors&, const Tensors&) {
  throw Unsupported("this op has no derivative in forward mode");
}

// Where each parameter is among the tensors of the arguments, which have the target too.
constexpr size_t kPlaces[kParameters] = {0, 1, 3};

// The gradient of each argument, from the results of a call that `computed` some of them.
Tensors gradients_from(std::span<const Tensor> results, Mask computed, Mask wanted,
                       const Tensor& upstream, ScalarType dtype) {
  Tensors gradients(kPlaces[kBias] + 1);
  for (int which = 0, next = kGradients; which < kParameters; next += computed[which++]) {
    SINGE_REQUIRE_AS(Unsupported, computed[which] || !wanted[which],
                     "this op has no second derivative");
    if (wanted[which])
      gradients[kPlaces[which]] = scaled(results[next], results[kFactor], upstream, dtype);
  }
  return gradients;
}

Derivative derive_head(Arguments arguments, const TensorFlags& inputs) {
  const Head head = head_of(arguments);
  require_constant_weight(head.class_weight);
  const ScalarType dtype = head.input.scalar_type();
  const auto mask_of = [has_bias = head.bias.defined()](const TensorFlags& wanted) {
    return Mask{wanted[kPlaces[kInput]], wanted[kPlaces[kWeight]],
                has_bias && wanted[kPlaces[kBias]]};
  };

  if (head.options.reduction != Reduction::kNone) {
    const size_t count = kGradients + std::ranges::count(head.wanted, true);
    TensorFlags saves(inputs.size() + kFactor, false);
    saves.resize(inputs.size() + count, true);
    const auto scale = [=, computed = head.wanted](const Tensors& saved, const Tensors& gradients,
                                                   const TensorFlags& wanted) {
      require_first_order(gradients);
      return gradients_from(std::span(saved).last(count), computed, mask_of(wanted),
                            gradients[kLoss], dtype);
    };
    return {std::move(saves), scale, refuse_forward_mode};
  }

  // The tensors come back from autograd, which checks that they have not changed.
  torch::jit::Stack others = arguments.vec();
  for (IValue& argument : others) {
    if (argument.isTensor()) argument = Tensor();
  }
  const auto recompute = [=](const Tensors& saved, const Tensors& gradients,
                             const TensorFlags& wanted) {
    require_first_order(gradients);
    torch::jit::Stack all = others;
    for (auto next = saved.begin(); IValue& argument : all) {
      if (argument.isTensor()) argument = *next++;
    }
    const Mask mask = mask_of(wanted);
    return gradients_from(call_with_gradients(all, gradients[kLoss], mask), mask, mask, {}, dtype);
  };
  return {TensorFlags(inputs.size(), true), recompute, refuse_forward_mode};
}

Tensors for_training(Arguments arguments) {
  const Head head = head_of(arguments);
  Mask wanted = {};
  if (head.options.reduction != Reduction::kNone && at::GradMode::is_enabled()) {
    for (int which = 0; which < kParameters; ++which)
      wanted[which] = head.parameter(which).defined() && head.parameter(which).requires_grad();
  }
  return {call_with_gradients(arguments.vec(), {}, wanted)[kLoss]};
}

}  // namespace

void define_linear_cross_entropy(Registry& registry) {
  const std::string parameters =
      "Tensor input, Tensor linear_weight, Tensor target, *, Tensor? linear_bias=None, "
      "Tensor? weight=None, str reduction=\"mean\", int ignore_index=-100, "
      "float label_smoothing=0.0, float? softcap=None";
  registry.define({.name = "_linear_cross_entropy",
                   .overload = "",
                   .parameters = parameters + ", int? chunk, Tensor? upstream, bool[] wanted",
                   .returns = "Tensor[]",
                   .run = run_head,
                   .derive = derive_head});
  registry.define({.name = "linear_cross_entropy",
                   .overload = "",
                   .parameters = parameters,
                   .run = run_head,
                   .for_training = for_training});
}

}  // namespace singe
