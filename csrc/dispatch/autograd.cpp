#include "dispatch/autograd.h"

namespace singe {
namespace {

namespace autograd = torch::autograd;

bool has_tangent(const Tensor& tensor) { return tensor.defined() && tensor._fw_grad(0).defined(); }

bool wants_gradient(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

bool is_differentiable(const Tensor& tensor) {
  return autograd::isDifferentiableType(tensor.scalar_type());
}

void require_derivative(const Definition& definition) {
  TORCH_CHECK(definition.derive, "singe::", definition.name, ": ",
              definition.writes == Writes::kNothing ? "this op is for inference, and"
                                                    : "writing to a given tensor",
              " does not support automatic differentiation, but an argument requires grad or has a "
              "tangent");
}

class Backward final : public autograd::Node {
 public:
  Backward(std::string_view op, Derivative derivative, const Tensors& inputs,
           autograd::edge_list edges)
      : op_(op), backward_(std::move(derivative.backward)), saves_(std::move(derivative.saves)) {
    set_next_edges(std::move(edges));
    for (const Tensor& input : inputs) save(input, false);
  }

  // A result must have this node as its history first.
  void save(const Tensor& tensor, bool is_result) {
    const bool is_read = saved_.size() < saves_.size() && saves_[saved_.size()];
    Saved& saved = saved_.emplace_back();
    if (!is_read) return;
    saved.variable = autograd::SavedVariable(tensor, is_result);
    if (!is_result) return;
    saved.counter = autograd::impl::version_counter(tensor);
    saved.version = tensor._version();
  }

  std::string name() const override { return c10::str("singe::", op_, "_backward"); }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (Saved& saved : saved_) saved.variable.reset_data();
  }

 private:
  struct Saved {
    autograd::SavedVariable variable;
    // Of a result, which its owner is free to overwrite.
    std::optional<c10::VariableVersion> counter;
    uint32_t version = 0;
  };

  Tensors apply(Tensors&& gradients) override {
    const std::lock_guard lock(mutex_);
    if (std::ranges::none_of(gradients, &Tensor::defined)) return Tensors(num_outputs());
    Tensors tensors;
    for (const auto& [variable, counter, version] : saved_) {
      const bool overwritten = counter && counter->current_version() != version;
      tensors.push_back(overwritten ? Tensor() : variable.unpack(getptr()));
    }
    TensorFlags wanted;
    while (wanted.size() < num_outputs())
      wanted.push_back(task_should_compute_output(wanted.size()));
    Tensors results;
    with_errors_named(op_, [&] { results = backward_(tensors, gradients, wanted); });
    results.resize(num_outputs());
    return results;
  }

  std::string_view op_;
  decltype(Derivative::backward) backward_;
  TensorFlags saves_;
  std::vector<Saved> saved_;
};

}  // namespace

bool needs_autograd(Arguments arguments) {
  return std::ranges::any_of(arguments, [](const IValue& value) {
    if (value.isTensor()) return wants_gradient(value.toTensor()) || has_tangent(value.toTensor());
    return value.isList() && needs_autograd(value.toListRef());
  });
}

History::History(const Definition& definition, Arguments arguments, Tensors written)
    : definition_(definition),
      arguments_(arguments),
      inputs_(tensors_in(arguments)),
      written_(std::move(written)) {
  for (const Tensor& input : inputs_) wanted_.push_back(wants_gradient(input));
  const bool any_wanted = std::ranges::count(wanted_, true);
  if (definition.returns_differentiable && definition.returns_differentiable(arguments)) {
    require_derivative(definition);
  }
  for (const Tensor& destination : written_) {
    if (!is_differentiable(destination)) continue;
    require_derivative(definition);
    autograd::check_inplace(destination, any_wanted);
    // A write spoils the history of some views of the same tensor, such as those from `chunk`.
    if (any_wanted) edges_ = autograd::collect_next_edges(inputs_);
  }
}

void History::record(const Tensors& results) {
  if (std::ranges::none_of(results, is_differentiable)) return;
  with_errors_named(definition_.name, [&] {
    const Derivative derivative = definition_.derive(arguments_, wanted_);
    // Tangents first, since a result is saved with its own.
    if (std::ranges::any_of(inputs_, has_tangent)) attach_tangents(derivative, results);
    if (std::ranges::count(wanted_, true)) attach_node(derivative, results);
  });
}

void History::attach_node(Derivative derivative, const Tensors& results) {
  const std::vector<bool> constants = derivative.constant_results;
  const bool saves_results = derivative.saves.size() > inputs_.size();
  if (edges_.empty()) edges_ = autograd::collect_next_edges(inputs_);
  const auto node =
      make_node<Backward>(definition_.name, std::move(derivative), inputs_, std::move(edges_));
  if (!written_.empty()) return void(autograd::rebase_history(results[0], node));
  for (size_t index = 0; index < results.size(); ++index) {
    const bool constant =
        !is_differentiable(results[index]) || (!constants.empty() && constants[index]);
    autograd::set_history(constant ? Tensor() : results[index], node);
    if (saves_results) node->save(results[index], true);
  }
}

void History::attach_tangents(const Derivative& derivative, const Tensors& results) {
  Tensors primals, tangents;
  for (const Tensor& input : inputs_) {
    primals.push_back(has_tangent(input) ? input._fw_primal(0) : input);
    tangents.push_back(has_tangent(input) ? input._fw_grad(0) : Tensor());
  }
  const Tensors moved = derivative.forward(primals, tangents);
  for (size_t index = 0; index < results.size(); ++index) {
    const Tensor& result = results[index];
    if (!moved[index].defined() || !is_differentiable(result)) continue;
    // Views of a tensor that is written in place share its tangent, so that is written too.
    const Tensor tangent =
        has_tangent(result) ? result._fw_grad(0).copy_(moved[index]) : moved[index];
    result._set_fw_grad(tangent, 0, !written_.empty());
  }
}

}  // namespace singe
