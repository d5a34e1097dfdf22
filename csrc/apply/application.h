// A program applied to tensors and numbers: the one path of all elementwise ops, reductions, norms
// and fused functions.
#pragma once

#include <forward_list>

#include "dispatch/definition.h"
#include "plan/problem.h"

namespace singe {

// How a new result is laid out.
enum class Strides { kFollowOperands, kContiguous, kLikeInput };

struct Application {
  const Program* program;
  c10::SmallVector<const IValue*, 6> operands;  // for each input of the program
  Strides strides = Strides::kFollowOperands;
  std::forward_list<IValue> own_numbers = {};  // the operands that are no arguments of the op

  void add_number(IValue number) {
    operands.push_back(&own_numbers.emplace_front(std::move(number)));
  }

  // The order of a reduction that is a norm.
  double order_of(const Node& norm) const;
};

// Refuses operands that are not those which the program declares.
Application with_operands(const Program& program, Arguments tensors, Arguments numbers);

// `part`, applied to those of `operands` that it reads.
Application applying(const Subprogram& part, c10::ArrayRef<const IValue*> operands);

// Makes a result for each output of the program, and fills it.
void run(Call& call, const Application& application);

// The operands that are tensors must be those of the op's arguments, in order.
Derivative derive(const Application& application, const TensorFlags& wanted);

// The arguments with which `singe::fused` computes the same.
torch::jit::Stack fused_arguments(const Application& application);

// An op that applies a program. It gets its derivatives, and its rules for vmap and DTensor, from
// that. `prepare(arguments, out)` checks the op's own rules, and says what to apply; `out` is the
// tensor that the caller gave for the first result, if any.
template <class Prepare>
Definition program_op(std::string name, std::string overload, std::string parameters,
                      Prepare prepare, std::string returns = "Tensor") {
  return {
      .name = std::move(name),
      .overload = std::move(overload),
      .parameters = std::move(parameters),
      .returns = std::move(returns),
      .run = [prepare](Call& call) { run(call, prepare(call.arguments, call.destination())); },
      .derive =
          [prepare](Arguments arguments, const TensorFlags& wanted) {
            return derive(prepare(arguments, nullptr), wanted);
          },
      .lower =
          [prepare](const Call& call) {
            return fused_arguments(prepare(call.arguments, call.destination()));
          },
  };
}

// Calls `singe::fused`, so that autograd and tracing see it.
Tensors call_program(const Application& application);

// The sum of `tensor` over `dims`, in `dtype`.
Tensor sum_over(const Tensor& tensor, DimMask dims, bool keepdim, ScalarType dtype);

// The program of that sum.
const Program& summation(ScalarType from, ScalarType to, DimMask dims, bool keepdim);

// The dims along which an operand of `sizes` is repeated to fill `full`.
DimMask repeated_dims(c10::SymIntArrayRef sizes, c10::SymIntArrayRef full);

// Copies `source` to `destination`, broadcasting and converting.
void copy_into(const Tensor& destination, const Tensor& source);
Problem describe_copy(const Tensor& destination, const Tensor& source);

}  // namespace singe
