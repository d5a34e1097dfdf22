#include "apply/application.h"

#include "apply/portable.h"
#include "backend/backend.h"
#include "plan/planner.h"
#include "program/functions.h"
#include "program/rows.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

Operand input_operand(const IValue& value, ProgramInput input, c10::Device device, int rank) {
  const DType dtype = input.dtype;
  if (input.kind == Kind::position) {
    Operand counter(dtype, Layout::kIota);
    counter.view.strides = Dims(rank, 0);
    if (rank > 0)
      counter.view.strides[rank - 1 - wrap_dim(value.toInt(), rank, "a position's dim")] = 1;
    return counter;
  }
  if (value.isTensor() && value.toTensor().device() == device)
    return operand_of(value.toTensor(), dtype, rank);
  Operand operand(dtype, Layout::kImmediate);
  operand.bits = value.isTensor() ? repeated(value.toTensor().const_data_ptr(), size_of(dtype))
                                  : bits_of(value.toScalar(), scalar_type_of(dtype));
  return operand;
}

// Marks the reduced dims, and spreads the output's strides over the kept ones.
void describe_reduction(Problem& problem, const Reducing& reducing) {
  const DimSet reduced = reducing.of_rank(problem.rank());
  const bool numbered = finds_position(problem.program->outputs[0].combiner);
  Dims& strides = problem.operands.back().view.strides;
  const Dims packed = strides;
  int64_t position = numbered;
  for (int d = 0, next = 0; d < problem.rank(); ++d) {
    Dim& dim = problem.dims[d];
    if (reduced[problem.rank() - 1 - d]) {
      dim.role = Role::kReduced;
      dim.position = std::exchange(position, position * dim.size);
      strides[d] = 0;
      next += reducing.keepdim;
    } else {
      strides[d] = packed[next++];
    }
  }
}

// Where no kernel can hold a row, each of its reductions gets a pass of its own.
void evaluate_in_passes(const Application& application, c10::SymIntArrayRef sizes,
                        c10::ArrayRef<Tensor> outputs) {
  const auto& [statistic, rest] = hoist_row_step(*application.program);
  Sizes kept(sizes);
  if (!kept.empty()) kept.back() = 1;
  const ScalarType dtype = scalar_type_of(statistic.program->outputs[0].dtype);
  const IValue per_row = allocate(dense_shape(kept), dtype, outputs[0].device());
  evaluate(applying(statistic, application.operands, {{{-1}}, true}), sizes, per_row.toTensor());
  auto operands = application.operands;
  operands.push_back(&per_row);
  evaluate(applying(rest, operands, application.reducing), sizes, outputs);
}

Shape reduced_shape(const Sizes& sizes, const Reducing& reducing, const ProgramOutput& output) {
  require_countable(sizes);
  const DimSet reduced = reducing.of_rank(sizes.size());
  Sizes kept;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (!reduced[dim] || reducing.keepdim) kept.push_back(reduced[dim] ? 1 : sizes[dim]);
    if (!reduced[dim] || has_identity(output) || !is_zero(sizes[dim])) continue;
    const std::string why =
        c10::str("expected the reduced dim ", dim, " to have elements, since this ",
                 "reduction has no identity, but got shape ", c10::SymIntArrayRef(sizes));
    const bool names_dim = finds_position(output.combiner) || reducing.dims;
    names_dim ? refuse<BadIndex>(why) : refuse<Refusal>(why);
  }
  return dense_shape(std::move(kept));
}

Shape result_shape(const Application& application, const ProgramOutput& output, const Sizes& sizes,
                   const TensorRefs& tensors) {
  if (output.combiner != Combiner::none) return reduced_shape(sizes, application.reducing, output);
  switch (application.strides) {
    case Strides::kContiguous: return dense_shape(sizes);
    case Strides::kLikeInput: return shape_like(*tensors[0]);
    default: return shape_following(sizes, tensors, tensors.size() < output.inputs.size());
  }
}

// A destination that a later launch still has to read is written last, from a temporary.
void evaluate_in_turn(const Application& application, c10::ArrayRef<Group> groups,
                      c10::ArrayRef<Tensor> results) {
  std::vector<Application> parts;
  for (const Group& group : groups) {
    parts.push_back(
        applying(group.part_of(*application.program), application.operands, application.reducing));
  }
  std::vector<std::pair<Tensor, Tensor>> deferred;
  for (size_t g = 0; g < groups.size(); ++g) {
    Tensors outputs;
    for (const int output : groups[g].outputs) {
      const Tensor& result = results[output];
      const auto reads_it = [&](const Application& later) {
        return std::ranges::any_of(later.operands, [&](const IValue* operand) {
          return operand->isTensor() && may_share_memory(operand->toTensor(), result);
        });
      };
      const bool defers = std::any_of(parts.begin() + g + 1, parts.end(), reads_it);
      outputs.push_back(defers ? allocate(shape_like(result), result.scalar_type(), result.device())
                               : result);
      if (defers) deferred.emplace_back(result, outputs.back());
    }
    evaluate(parts[g], groups[g].sizes, outputs);
  }
  for (const auto& [destination, value] : deferred) copy_into(destination, value);
}

}  // namespace

DimSet Reducing::of_rank(int rank) const {
  SINGE_REQUIRE(rank <= kMaxRank, "expected at most ", kMaxRank, " dims, but got ", rank);
  if (!dims) return DimSet().set();
  DimSet set;
  for (const int64_t dim : *dims) {
    const int wrapped = wrap_dim(dim, rank, "dim");
    SINGE_REQUIRE(!set[wrapped], "expected each dim once, but got dim ", wrapped, " twice");
    set[wrapped] = true;
  }
  return set;
}

TensorRefs Application::tensors_of(std::span<const int> inputs) const {
  TensorRefs tensors;
  for (const int input : inputs) {
    if (operands[input]->isTensor()) tensors.push_back(&operands[input]->toTensor());
  }
  return tensors;
}

void add_to_group(Groups& groups, const Program& program, int output, Sizes sizes) {
  const bool reduces = program.outputs[output].combiner != Combiner::none;
  auto group = std::ranges::find_if(groups, [&](const Group& other) {
    return !reduces && !other.reduces && same_sizes(other.sizes, sizes);
  });
  if (group == groups.end()) group = &groups.emplace_back(Group{std::move(sizes), reduces});
  group->outputs.push_back(output);
}

Problem describe(const Application& application, c10::IntArrayRef sizes,
                 c10::ArrayRef<Tensor> outputs) {
  const Program& program = *application.program;
  Problem problem = problem_over(program, sizes);
  for (size_t i = 0; i < program.inputs.size(); ++i) {
    problem.operands.push_back(input_operand(*application.operands[i], program.inputs[i],
                                             outputs[0].device(), sizes.size()));
  }
  for (size_t o = 0; o < outputs.size(); ++o) {
    problem.operands.push_back(operand_of(outputs[o], program.outputs[o].dtype, sizes.size()));
  }
  if (program.reduces()) {
    describe_reduction(problem, application.reducing);
  } else if (program.row_steps > 0 && !sizes.empty()) {
    problem.dims[0].role = Role::kRow;
  }
  return problem;
}

Application applying(const Subprogram& part, c10::ArrayRef<const IValue*> operands,
                     Reducing reducing) {
  Application application = {part.program, {}, std::move(reducing)};
  for (const int source : part.sources) application.operands.push_back(operands[source]);
  return application;
}

void evaluate(const Application& application, c10::SymIntArrayRef sizes,
              c10::ArrayRef<Tensor> outputs) {
  const c10::Device device = outputs[0].device();
  const auto solve = [&](Backend& backend) {
    if (outputs[0].numel() == 0) return;
    Problem problem = describe(application, c10::asIntArrayRefUnchecked(sizes), outputs);
    if (application.program->row_steps > 0 && !suits_row_strategy(problem)) {
      return evaluate_in_passes(application, sizes, outputs);
    }
    backend.solve(std::move(problem), device);
  };
  solve_or_define(device, solve, [&] { evaluate_portably(application, sizes, outputs); });
}

void run(Call& call, const Application& application) {
  const Program& program = *application.program;
  TensorRefs all;
  for (const IValue* operand : application.operands) {
    if (operand->isTensor()) all.push_back(&operand->toTensor());
  }
  const c10::Device device = common_device(all, true);

  Groups groups;
  for (const ProgramOutput& output : program.outputs) {
    const TensorRefs tensors = application.tensors_of(output.inputs);
    const bool reduces = output.combiner != Combiner::none;
    Sizes sizes = broadcast_sizes(tensors);
    const int index = call.results.size();
    call.result(result_shape(application, output, sizes, tensors), scalar_type_of(output.dtype),
                device, {all, !reduces});
    add_to_group(groups, program, index, std::move(sizes));
  }

  if (evaluate_with_sums(application, groups, call.results)) return;
  // An input that nothing reads need not broadcast, so it must not reach the planner.
  const auto is_read = [](const Node& node) { return node.op == Op::input; };
  if (groups.size() == 1 &&
      std::ranges::count_if(program.nodes, is_read) == std::ssize(program.inputs)) {
    evaluate(application, groups[0].sizes, call.results);
  } else {
    evaluate_in_turn(application, groups, call.results);
  }
}

Problem describe_copy(const Tensor& destination, const Tensor& source) {
  const IValue operand = source;
  return describe({&copy_program(source.scalar_type(), destination.scalar_type()), {&operand}},
                  destination.sizes(), destination);
}

void copy_into(const Tensor& destination, const Tensor& source) {
  produce(destination, [&] { return describe_copy(destination, source); }, [&] { return source; });
}

}  // namespace singe
