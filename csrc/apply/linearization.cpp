// The derivative of an application: the derived programs, applied through `singe::fused`.
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "apply/scatter.h"
#include "apply/shapes.h"
#include "backend/backend.h"
#include "program/derivative.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

Tensors call_derived(const Subprogram& derived, const std::vector<IValue>& arguments) {
  c10::SmallVector<const IValue*, 8> operands;
  for (const IValue& argument : arguments) operands.push_back(&argument);
  return call_program(applying(derived, operands));
}

// Whether kernels may run on these with no op in between: nothing records, traces or wraps them.
bool are_unobserved(const std::vector<IValue>& arguments, c10::Device device) {
  if (c10::GradMode::is_enabled() || c10::impl::dispatch_mode_enabled() || !backend_for(device))
    return false;
  const c10::DispatchKeySet ordinary = c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                       c10::autocast_dispatch_keyset |
                                       c10::DispatchKeySet(c10::DispatchKey::Dense);
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  if (included != c10::default_included_set) return false;
  return std::ranges::all_of(arguments, [&](const IValue& argument) {
    if (!argument.isTensor() || !argument.toTensor().defined()) return true;
    const Tensor& tensor = argument.toTensor();
    return (tensor.key_set() - ordinary).highestFunctionalityKey() == c10::DispatchKey::Undefined &&
           tensor.device() == device && !tensor._fw_grad(0).defined();
  });
}

// Both factors broadcast to the terms, but may have more leading dims of size 1.
Tensor weighted_sums(Scatter scatter, DType dtype) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::OptionalDeviceGuard on_device(scatter.terms.device());
  const Sizes sizes = gathered_sizes(scatter.sizes, scatter.index.sym_sizes(), scatter.dim);
  for (Tensor* factor : {&scatter.terms, &scatter.weights}) {
    while (factor->dim() > std::ssize(sizes)) *factor = factor->select(0, 0);
  }
  scatter.terms = scatter.terms.expand_symint(sizes);
  const Tensor table =
      allocate(table_shape(scatter), scalar_type_of(dtype), scatter.terms.device());
  scatter_into(table, scatter);
  return table;
}

class Linearization {
 public:
  explicit Linearization(const Application& application)
      : program_(*application.program), shapes_(application), request_{&program_, {}, {}, {}} {
    for (int input = 0; const IValue* operand : application.operands) {
      const Sizes& sizes = input_sizes_.emplace_back(input_sizes(application, input++));
      request_.inputs.push_back({varying_dims(sizes), int(sizes.size()), false});
      numbers_.push_back(operand->isTensor() ? IValue() : *operand);
      tensor_index_.push_back(operand->isTensor() ? tensor_count_++ : -1);
    }
    request_.outputs.resize(program_.outputs.size());
    for (size_t index = 0; index < shapes_.outputs.size() + shapes_.reductions.size(); ++index) {
      size_t first = 0;
      while (first < index && !same_sizes(shape(first), shape(index))) ++first;
      request_.shapes.push_back(first);
    }
  }

  // A result's owner may overwrite it, so the inputs that would stand in for it are saved too.
  TensorFlags read_backward(const TensorFlags& wanted) const {
    TensorFlags read(tensor_count_);
    PullbackRequest request = request_for(wanted);
    const auto mark = [&] {
      const Pullback& derived = pullback(request);
      for (size_t index = 0; index < program_.gathers.size(); ++index) {
        if (derived.gather_places[index] >= 0)
          read[tensor_index_[program_.gathers[index].index]] = true;
      }
      if (!derived.computed) return;
      for (const size_t source : derived.computed->sources) {
        if (source < numbers_.size()) {
          if (tensor_index_[source] >= 0) read[tensor_index_[source]] = true;
        } else if (const size_t result = source - numbers_.size();
                   result < program_.outputs.size()) {
          read.resize(tensor_count_ + program_.outputs.size());
          read[tensor_count_ + result] = true;
        }
      }
    };
    for (PullbackRequest::Output& output : request.outputs) output.has_gradient = true;
    mark();
    bool has_results = false;
    for (size_t o = 0; o < program_.outputs.size(); ++o)
      has_results |= request.outputs[o].has_result = holds_reduction(program_, program_.outputs[o]);
    if (has_results) mark();
    return read;
  }

  std::vector<bool> constant_outputs(const TensorFlags& moving) const {
    std::vector<bool> constant;
    for (const std::vector<int>& inputs : differentiable_inputs(program_))
      constant.push_back(
          std::ranges::none_of(inputs, [&](int input) { return is_among(moving, input); }));
    return constant;
  }

  Tensors backward(const Tensors& saved, const Tensors& gradients,
                   const TensorFlags& wanted) const {
    PullbackRequest request = request_for(wanted);
    std::vector<IValue> arguments = inputs_from(saved);
    for (size_t o = 0; o < program_.outputs.size(); ++o) {
      const Tensor result = tensor_count_ + o < saved.size() ? saved[tensor_count_ + o] : Tensor();
      request.outputs[o] = {gradients[o].defined(), result.defined()};
      arguments.push_back(unsqueezed(result, o));
    }
    for (size_t o = 0; o < program_.outputs.size(); ++o)
      arguments.push_back(unsqueezed(gradients[o], o));

    if (!program_.gathers.empty()) {
      const IValue& index = arguments[program_.gathers[0].index];
      request.takes_weights =
          index.toTensor().defined() && are_unobserved(arguments, index.toTensor().device());
    }
    const auto& [computed, counts, places, gather_places, weight_places] = pullback(request);
    for (const auto& [index, dims] : counts) {
      SymInt count = 1;
      for (DimMask rest = dims; rest; rest &= rest - 1)
        count *= size_along(shape(index), rest & -rest);
      arguments.push_back(count);
    }
    const Tensors outputs = computed ? call_derived(*computed, arguments) : Tensors();
    const auto gradient_at = [&](size_t place, const Sizes& sizes) {
      const Tensor& gradient = place < arguments.size() ? arguments[place].toTensor()
                                                        : outputs[place - arguments.size()];
      return same_sizes(gradient.sym_sizes(), sizes) ? gradient : gradient.expand_symint(sizes);
    };
    Tensors results(tensor_count_);
    for (size_t input = 0; input < places.size(); ++input) {
      if (places[input] >= 0)
        results[tensor_index_[input]] = gradient_at(places[input], input_sizes_[input]);
    }
    for (size_t at = 0; at < gather_places.size(); ++at) {
      if (gather_places[at] < 0) continue;
      const auto& [node, table, index, dim, wraps] = program_.gathers[at];
      const c10::SymIntArrayRef sizes = input_sizes_[table];
      Tensor sums;
      if (weight_places[at] >= 0) {
        sums = weighted_sums(
            {arguments[gather_places[at]].toTensor(), arguments[index].toTensor(),
             input_sizes_[table], dim, wraps, arguments[weight_places[at]].toTensor()},
            program_.inputs[table].dtype);
      } else {
        const Tensor terms =
            gradient_at(gather_places[at], gathered_sizes(sizes, input_sizes_[index], dim));
        sums = call_op("_gather_backward",
                       {terms, arguments[index], -1 - std::countr_zero(dim), sizes, wraps})[0];
      }
      Tensor& total = results[tensor_index_[table]];
      total = total.defined() ? total + sums : sums;
    }
    return results;
  }

  Tensors forward(const Tensors& inputs, const Tensors& tangents) const {
    TensorFlags moves;
    for (const Tensor& tangent : tangents) moves.push_back(tangent.defined());
    const std::vector<bool> constant = constant_outputs(moves);
    Tensors results(constant.size());
    if (!std::ranges::count(constant, false)) return results;

    std::vector<IValue> arguments = inputs_from(inputs);
    std::vector<int> moving;
    for (int input = 0; input < std::ssize(numbers_); ++input) {
      if (!is_among(moves, input)) continue;
      moving.push_back(input);
      const ScalarType dtype = scalar_type_of(program_.inputs[input].dtype);
      arguments.push_back(tangents[tensor_index_[input]].to(dtype));
    }
    const Tensors computed = call_derived(pushforward(program_, moving), arguments);
    for (size_t o = 0, next = 0; o < results.size(); ++o) {
      if (!constant[o]) results[o] = computed[next++];
    }
    return results;
  }

 private:
  // As `PullbackRequest` numbers them.
  const Sizes& shape(size_t index) const {
    const size_t outputs = shapes_.outputs.size(), values = outputs + shapes_.reductions.size();
    return index < outputs  ? shapes_.outputs[index]
           : index < values ? shapes_.reductions[index - outputs]
                            : input_sizes_[index - values];
  }

  bool is_among(const TensorFlags& flags, int input) const {
    return tensor_index_[input] >= 0 && flags[tensor_index_[input]];
  }

  PullbackRequest request_for(const TensorFlags& wanted) const {
    PullbackRequest request = request_;
    for (size_t input = 0; input < numbers_.size(); ++input)
      request.inputs[input].wanted = is_among(wanted, input);
    return request;
  }

  std::vector<IValue> inputs_from(const Tensors& tensors) const {
    std::vector<IValue> inputs = numbers_;
    for (size_t input = 0; input < inputs.size(); ++input) {
      if (tensor_index_[input] >= 0) inputs[input] = tensors[tensor_index_[input]];
    }
    return inputs;
  }

  // A result or its gradient, with the dims that its output squeezes.
  Tensor unsqueezed(Tensor tensor, int output) const {
    const int rank = shapes_.outputs[output].size();
    for (int dim = 0; tensor.defined() && dim < rank; ++dim) {
      if (program_.outputs[output].squeezed >> (rank - 1 - dim) & 1) tensor = tensor.unsqueeze(dim);
    }
    return tensor;
  }

  const Program& program_;
  Shapes shapes_;
  PullbackRequest request_;
  std::vector<IValue> numbers_;  // for each input of the program, like the next two
  std::vector<int> tensor_index_;
  std::vector<Sizes> input_sizes_;
  int tensor_count_ = 0;
};

}  // namespace

Derivative derive(const Application& application, const TensorFlags& wanted) {
  const auto linear = std::make_shared<const Linearization>(application);
  return {linear->read_backward(wanted), std::bind_front(&Linearization::backward, linear),
          std::bind_front(&Linearization::forward, linear), linear->constant_outputs(wanted)};
}

}  // namespace singe
