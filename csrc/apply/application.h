// A program applied to tensors and numbers: the one path of all elementwise ops, reductions and
// fused functions.
#pragma once

#include "dispatch/definition.h"
#include "plan/problem.h"

namespace singe {

using DimSet = std::bitset<64>;

// The dims that the reducing outputs of a program reduce.
struct Reducing {
  std::optional<c10::SmallVector<int64_t, 6>> dims;  // all, if there is no list
  bool keepdim = false;

  DimSet of_rank(int rank) const;
};

// How a new result is laid out.
enum class Strides { kFollowOperands, kContiguous, kLikeInput };

struct Application {
  const Program* program;
  c10::SmallVector<const IValue*, 6> operands;  // for each input of the program
  Reducing reducing = {};
  Strides strides = Strides::kFollowOperands;

  TensorRefs tensors_of(std::span<const int> inputs) const;
};

// Outputs that share a launch, and a derived program: elementwise ones of one shape, or a single
// reduction.
struct Group {
  Sizes sizes;  // before any reduction
  bool reduces;
  c10::SmallVector<int, 4> outputs = {};

  const Subprogram& part_of(const Program& program) const {
    return select(program, {outputs.begin(), outputs.end()});
  }
};

using Groups = c10::SmallVector<Group, 1>;

// Adds an output of `program` to the group that it belongs in, which may be a new one.
void add_to_group(Groups& groups, const Program& program, int output, Sizes sizes);

// Makes a result for each output of the program, and fills it.
void run(Call& call, const Application& application);

// The operands that are tensors must be those of `arguments`, in order.
Derivative derive(const Application& application, const TensorFlags& wanted);

// Calls `singe::fused`, so that autograd and tracing see it.
Tensors call_program(const Subprogram& part, c10::ArrayRef<IValue> arguments,
                     const Reducing& reducing = {});

// The sum of `tensor` over `dims`, in `dtype`.
Tensor sum_over(const Tensor& tensor, Reducing dims, ScalarType dtype);

// The program that sums one tensor.
const Program& summation(ScalarType from, ScalarType to);

// The dims along which an operand of `sizes` is repeated to fill `full`.
Reducing repeated_dims(c10::SymIntArrayRef sizes, c10::SymIntArrayRef full);

// Fills `outputs` with the values of a program that has the one shape `sizes` before it reduces.
void evaluate(const Application& application, c10::SymIntArrayRef sizes,
              c10::ArrayRef<Tensor> outputs);

// The same for groups that have one shape, of which some are sums, in one pass over the operands.
// False, with nothing done, if no kernel can do that well.
bool evaluate_with_sums(const Application& application, c10::ArrayRef<Group> groups,
                        c10::ArrayRef<Tensor> results);

// `part`, applied to those of `operands` that it reads.
Application applying(const Subprogram& part, c10::ArrayRef<const IValue*> operands,
                     Reducing reducing);

// What `evaluate` asks of the planner.
Problem describe(const Application& application, c10::IntArrayRef sizes,
                 c10::ArrayRef<Tensor> outputs);

// Copies `source` to `destination`, broadcasting and converting.
void copy_into(const Tensor& destination, const Tensor& source);
Problem describe_copy(const Tensor& destination, const Tensor& source);

}  // namespace singe
