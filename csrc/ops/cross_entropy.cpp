// `_cross_entropy` is `cross_entropy` with more results: the few numbers of each row that its
// gradient needs.
#include "backend/backend.h"
#include "ops/loss.h"

namespace singe {
namespace {

struct Operands {
  explicit Operands(Arguments arguments)
      : logits(arguments[0].toTensor()),
        target(arguments[1].toTensor()),
        weight(arguments[2].toOptional<Tensor>().value_or(Tensor())),
        options(arguments[3], arguments[4], arguments[5], arguments[6]) {}

  Tensor logits, target, weight;
  LossOptions options;
};

constexpr size_t kTensorArguments = 3;

enum Result { kLoss, kLabel, kTargetWeight, kAnchor, kLogTotal, kDivisor, kResults };

void run_with_rows(Call& call) {
  const Operands operands(call.arguments);
  const auto& [logits, target, weight, options] = operands;
  SINGE_REQUIRE(logits.dim() == 2, "expected an input of shape [rows, classes], but got ",
                logits.sym_sizes());
  const SymInt count = logits.sym_size(0);
  check_loss(logits, target, weight, {count}, logits.sym_size(1));

  const ScalarType dtype = loss_dtype(logits.scalar_type());
  const auto result = [&](Sizes sizes, ScalarType type) {
    return call.result(dense_shape(std::move(sizes)), type, operands.logits.device(), {{}});
  };
  const Tensor loss = result(options.reduction == Reduction::kNone ? Sizes{count} : Sizes(), dtype);
  const Rows rows = {result({count, 1}, label_dtype(logits.sym_size(1))), result({count, 1}, dtype),
                     result({count, 1}, logits.scalar_type()), result({count, 1}, dtype)};
  const Tensor divisor = result({}, dtype);

  const auto compute = [&](auto&...) {
    const CrossEntropy entropy("cross_entropy", operands.options, operands.target.unsqueeze(1),
                               rows, operands.weight, operands.logits.size(1), divisor);
    entropy.measure(operands.logits, 0);
    entropy.finish(loss);
  };
  solve_or_decompose(logits.device(), compute, compute);
}

// `inputs` are the tensors among the arguments, and `results` those of the call.
Tensor gradient_of(const LossOptions& options, std::span<const Tensor> inputs,
                   std::span<const Tensor> results, const Tensor& of_loss,
                   const Tensor& of_log_total) {
  const Rows rows = {results[kLabel], results[kTargetWeight], results[kAnchor], results[kLogTotal]};
  const Upstream upstream = {
      .loss = !of_loss.defined()  ? rows.log_total.new_zeros({})
              : of_loss.dim() > 0 ? of_loss.unsqueeze(1)
                                  : of_loss,
      .divisor = options.reduction == Reduction::kMean ? results[kDivisor] : Tensor(),
      .log_total = of_log_total};
  const Tensor weight = inputs.size() > 2 ? inputs[2] : Tensor();
  return call_program(logits_gradient(options, inputs[0], rows, weight, upstream))[0];
}

// Each row's tangent is the dot product of its gradient with the logits' tangent.
Tensors tangents_of(const LossOptions& options, const torch::jit::Stack& keywords, Tensors inputs,
                    const Tensors& tangents) {
  SINGE_REQUIRE(tangents.size() < 3 || !tangents[2].defined(),
                "the loss has no derivative in the classes' weight, but that has a tangent");
  inputs[0] = inputs[0].to(loss_dtype(inputs[0].scalar_type()));
  torch::jit::Stack arguments(inputs.begin(), inputs.end());
  arguments.resize(kTensorArguments);
  arguments.insert(arguments.end(), keywords.begin(), keywords.end());
  const Tensors results = call_op("_cross_entropy", std::move(arguments));

  const Tensor one = inputs[0].new_ones({});
  const Tensor terms = gradient_of(options, inputs, results, one, {}) * tangents[0];
  Tensors moved(kResults);
  moved[kLoss] = options.reduction == Reduction::kNone ? terms.sum(1) : terms.sum();
  moved[kLogTotal] = (gradient_of(options, inputs, results, {}, one) * tangents[0]).sum(1, true);
  return moved;
}

// The anchor counts as a constant, since no shift changes the loss.
Derivative derive_with_rows(Arguments arguments, const TensorFlags& inputs) {
  const Operands operands(arguments);
  require_constant_weight(operands.weight);
  TensorFlags saves(inputs.size() + kResults, true);
  saves[1] = saves[inputs.size() + kLoss] = false;  // The labels stand in for the target.
  std::vector<bool> constants(kResults, true);
  constants[kLoss] = constants[kLogTotal] = false;

  const auto backward = [options = operands.options](const Tensors& saved, const Tensors& gradients,
                                                     const TensorFlags& wanted) -> Tensors {
    const std::span all(saved);
    return {gradient_of(options, all.first(wanted.size()), all.last(kResults), gradients[kLoss],
                        gradients[kLogTotal])};
  };
  return {std::move(saves), backward,
          std::bind_front(tangents_of, operands.options, arguments.slice(kTensorArguments).vec()),
          std::move(constants)};
}

}  // namespace

void define_cross_entropy(Registry& registry) {
  const std::string parameters =
      "Tensor input, Tensor target, Tensor? weight=None, *, int ignore_index=-100, "
      "str reduction=\"mean\", float label_smoothing=0.0, float? softcap=None";
  registry.define({.name = "_cross_entropy",
                   .overload = "",
                   .parameters = parameters,
                   .returns = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
                   .run = run_with_rows,
                   .derive = derive_with_rows});
  registry.define({.name = "cross_entropy",
                   .overload = "",
                   .parameters = parameters,
                   .run =
                       [](Call& call) {
                         run_with_rows(call);
                         call.results.resize(1);
                       },
                   .for_training = [](Arguments arguments) -> Tensors {
                     return {call_op("_cross_entropy", arguments.vec())[kLoss]};
                   }});
}

}  // namespace singe
