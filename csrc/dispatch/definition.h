// What it takes to define an op. All ops are boxed: calls from Python arrive so, and one kernel for
// each dispatch key then serves every op.
#pragma once

#include "dispatch/call.h"

namespace singe {

// One flag for each tensor among an op's arguments, in order, with lists flattened.
using TensorFlags = std::vector<bool>;

// The derivative of one call. Its formulas call ops, so they are differentiable in turn.
struct Derivative {
  // The inputs, and after them any results, that `backward` reads. It gets undefined tensors for
  // the others, and for a result that has since been overwritten.
  TensorFlags saves;
  // From the gradients of the results, some undefined, those of the `wanted` inputs.
  std::function<Tensors(const Tensors& saved, const Tensors& gradients, const TensorFlags& wanted)>
      backward;
  // From the tangents of the inputs, some undefined, those of the results.
  std::function<Tensors(const Tensors& inputs, const Tensors& tangents)> forward;
  // For each result, whether no wanted input moves it. None is so, if this is empty.
  std::vector<bool> constant_results = {};
};

// What an op writes besides its results.
enum class Writes {
  kNothing,
  kOut,    // its last argument, which is resized to fit
  kGiven,  // the arguments that its schema marks, as they are
};

struct Definition {
  std::string name, overload;
  std::string parameters;
  std::string returns = "Tensor";
  // Checks the arguments, makes the results and fills them, on any device.
  std::function<void(Call&)> run;
  // Called after `run`, with the inputs that want a gradient. Empty for an op that has none.
  std::function<Derivative(Arguments, const TensorFlags& wanted)> derive = nullptr;
  // For an op that writes to its arguments: the values that they and its other results get, by
  // functional ops. Without it, torch.compile works out a way to keep the op in place.
  std::function<Tensors(Arguments)> functional = nullptr;
  Writes writes = Writes::kNothing;
  // Under autograd, the same results by other ops whose backward pass is cheaper, or else none.
  std::function<Tensors(Arguments)> for_training = nullptr;
  // For an op that has no derivative: whether a result beside its destinations would need one.
  std::function<bool(Arguments)> returns_differentiable = nullptr;
  // For an op that applies a program: the text, tensors and numbers of that.
  std::function<torch::jit::Stack(const Call&)> lower = nullptr;
  // Whether it draws from a generator, so that compilers must neither merge nor drop its calls.
  bool is_random = false;

  bool returns_destination() const { return returns == kDestination; }
  static constexpr const char* kDestination = "Tensor(a!)";
};

class Registry {
 public:
  explicit Registry(torch::Library& library) : library_(library) {}

  void define(Definition definition);
  void define_with_out(Definition definition);

 private:
  torch::Library& library_;
};

// By a name such as "aten::add.Tensor".
const c10::OperatorHandle& find_op(const std::string& name);

// Calls a singe op through the dispatcher, such as `call_op("pad", {x, pad, mode, {}})`.
Tensors call_op(std::string_view name, torch::jit::Stack arguments);

}  // namespace singe
