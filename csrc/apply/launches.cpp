#include "apply/launches.h"

#include <bit>

#include "program/gathers.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

Operand input_operand(const IValue& value, ProgramInput input, c10::Device device, int rank) {
  const DType dtype = input.dtype;
  if (input.kind == Kind::iota) {
    Operand iota(dtype, Layout::kIota);
    iota.view.strides = Dims(rank, 0);
    iota.view.strides[std::countr_zero(input.dim)] = value.toInt() != 1;
    return iota;
  }
  if (value.isTensor() && value.toTensor().device() == device)
    return operand_of(value.toTensor(), dtype, rank);
  Operand operand(dtype, Layout::kImmediate);
  operand.bits = value.isTensor() ? repeated(value.toTensor().const_data_ptr(), size_of(dtype))
                                  : bits_of(value.toScalar(), scalar_type_of(dtype));
  return operand;
}

void add_gather(Problem& problem, const Application& application, const ProgramGather& gather) {
  const auto operand = [&](int input) {
    return operand_of(application.operands[input]->toTensor(),
                      application.program->inputs[input].dtype, problem.rank());
  };
  const auto sizes = application.operands[gather.table]->toTensor().sym_sizes();
  add_gathered(problem, operand(gather.table), operand(gather.index), std::countr_zero(gather.dim),
               size_along(sizes, gather.dim).expect_int(), gather.wraps);
}

Operand output_operand(const Tensor& result, const ProgramOutput& output, int rank) {
  Operand operand = operand_of(result, output.dtype, rank);
  if (!output.squeezed) return operand;
  const Dims own = operand.view.strides;
  for (int dim = 0, next = 0; dim < rank; ++dim)
    operand.view.strides[dim] = dim < 64 && output.squeezed >> dim & 1 ? 0 : own[next++];
  return operand;
}

Problem describe_with_gathers(const Application& application, c10::IntArrayRef box,
                              c10::Device device) {
  const Program& program = *application.program;
  const auto& [launched, sources] = with_gathers_as_inputs(program);
  Problem problem = problem_over(*launched, box);
  for (const int i : sources)
    problem.operands.push_back(
        input_operand(*application.operands[i], program.inputs[i], device, box.size()));
  for (const ProgramGather& gather : program.gathers) add_gather(problem, application, gather);
  return problem;
}

void mark_reduced_dims(Problem& problem, const Node& reduction) {
  int64_t position = traits(reduction.op).typing == Typing::kArgReduction;
  for (int d = 0; d < problem.rank(); ++d) {
    if (!(reduction.payload >> d & 1)) continue;
    Dim& dim = problem.dims[d];
    dim.role = Role::kReduced;
    dim.position = std::exchange(position, position * dim.size);
  }
}

// The elements that a launch runs over to compute an output: those of the reduction whose shape it
// has, or else its own.
const Sizes& box_of(const Program& program, const Shapes& shapes, int index) {
  const ProgramOutput& output = program.outputs[index];
  if (output.direct.like_argument_of >= 0) return shapes.outputs[index];
  for (const int reduction : output.direct.reductions) {
    const Sizes& argument = shapes.reductions[reduction];
    const DimMask dims = program.node_of(program.reductions[reduction]).payload;
    if (output.finishes_reduction() || same_sizes(reduced(argument, dims), shapes.outputs[index]))
      return argument;
  }
  return shapes.outputs[index];
}

bool shares_one_box(const Program& program, const Shapes& shapes, const Sizes& box) {
  for (size_t index = 1; index < program.outputs.size(); ++index) {
    if (!same_sizes(box_of(program, shapes, index), box)) return false;
  }
  return true;
}

bool launch_at_once(Backend& backend, const Application& application, const Shapes& shapes,
                    c10::ArrayRef<Tensor> results) {
  const Program& program = *application.program;
  const Sizes& box = box_of(program, shapes, 0);
  if (!shares_one_box(program, shapes, box)) return false;
  const bool only_reduces = program.reductions.size() == 1 && program.outputs.size() == 1 &&
                            program.outputs[0].finishes_reduction();
  if (!program.reductions.empty() && !only_reduces)
    return launch_by_rows(backend, application, shapes, box, results);
  Problem problem = describe(application, c10::asIntArrayRefUnchecked(box), results);
  if (only_reduces) {
    const Node& reduction = program.node_of(program.reductions[0]);
    mark_reduced_dims(problem, reduction);
    if (reduction.op == Op::norm) problem.order = application.order_of(reduction);
  }
  backend.solve(std::move(problem), results[0].device());
  return true;
}

// Outputs go apart by their boxes. Those of one box go apart if they are reduced.
std::vector<std::vector<int>> split_outputs(const Program& program, const Shapes& shapes) {
  const bool has_one_box = shares_one_box(program, shapes, box_of(program, shapes, 0));
  const auto is_reduced = [&](int output) {
    return program.outputs[output].finishes_reduction() ||
           !same_sizes(box_of(program, shapes, output), shapes.outputs[output]);
  };
  std::vector<std::vector<int>> groups;
  for (int output = 0; output < std::ssize(program.outputs); ++output) {
    const auto found = std::ranges::find_if(groups, [&](const std::vector<int>& group) {
      return has_one_box
                 ? !is_reduced(output) && !is_reduced(group[0])
                 : same_sizes(box_of(program, shapes, output), box_of(program, shapes, group[0]));
    });
    (found == groups.end() ? groups.emplace_back() : *found).push_back(output);
  }
  return groups;
}

// The first reduction that more than one of the groups needs.
std::optional<int> shared_reduction(const Program& program,
                                    std::span<const std::vector<int>> groups) {
  for (int reduction = 0; reduction < std::ssize(program.reductions); ++reduction) {
    const auto needs_it = [&](const std::vector<int>& group) {
      return std::ranges::any_of(group, [&](int output) {
        return std::ranges::count(program.outputs[output].all.reductions, reduction) > 0;
      });
    };
    if (std::ranges::count_if(groups, needs_it) > 1) return reduction;
  }
  return std::nullopt;
}

void launch(Backend& backend, const Application& application, c10::ArrayRef<Tensor> results) {
  launch(backend, application, Shapes(application), results);
}

// Gives a reduction a pass of its own, whose result the rest reads as an input.
void launch_hoisted(Backend& backend, const Application& application, const Shapes& shapes,
                    int index, c10::ArrayRef<Tensor> results) {
  const Node& node = application.program->node_of(application.program->reductions[index]);
  const auto& [reduction, rest] = hoist(*application.program, index);
  const IValue value = allocate(dense_shape(reduced(shapes.reductions[index], node.payload)),
                                scalar_type_of(node.dtype), results[0].device());
  launch(backend, applying(reduction, application.operands), value.toTensor());
  auto operands = application.operands;
  operands.push_back(&value);
  launch(backend, applying(rest, operands), results);
}

// A destination that a later group still has to read is written last, from a temporary.
void launch_in_turn(Backend& backend, const Application& application,
                    std::span<const std::vector<int>> groups, c10::ArrayRef<Tensor> results) {
  std::vector<Application> parts;
  for (const std::vector<int>& group : groups)
    parts.push_back(applying(select(*application.program, group), application.operands));
  std::vector<std::pair<Tensor, Tensor>> deferred;
  for (size_t g = 0; g < groups.size(); ++g) {
    Tensors written;
    for (const int output : groups[g]) {
      const Tensor& result = results[output];
      const auto reads_it = [&](const Application& later) {
        return std::ranges::any_of(later.operands, [&](const IValue* operand) {
          return operand->isTensor() && may_share_memory(operand->toTensor(), result);
        });
      };
      const bool defers = std::any_of(parts.begin() + g + 1, parts.end(), reads_it);
      written.push_back(defers ? allocate_like(result) : result);
      if (defers) deferred.emplace_back(result, written.back());
    }
    launch(backend, parts[g], written);
  }
  for (const auto& [destination, value] : deferred) copy_into(destination, value);
}

}  // namespace

Problem describe_inputs(const Application& application, c10::IntArrayRef box, c10::Device device) {
  const Program& program = *application.program;
  // An input that nothing reads need not broadcast, so it must not reach the planner.
  if (!program.reads_every_input)
    return describe_inputs(applying(without_expands(program), application.operands), box, device);
  if (!program.gathers.empty()) return describe_with_gathers(application, box, device);
  Problem problem = problem_over(program, box);
  for (size_t i = 0; i < program.inputs.size(); ++i)
    problem.operands.push_back(
        input_operand(*application.operands[i], program.inputs[i], device, box.size()));
  return problem;
}

Problem describe(const Application& application, c10::IntArrayRef box,
                 c10::ArrayRef<Tensor> results) {
  Problem problem = describe_inputs(application, box, results[0].device());
  for (size_t o = 0; o < results.size(); ++o)
    problem.operands.push_back(output_operand(results[o], problem.program->outputs[o], box.size()));
  return problem;
}

void launch(Backend& backend, const Application& application, const Shapes& shapes,
            c10::ArrayRef<Tensor> results) {
  if (std::ranges::none_of(results, [](const Tensor& result) { return result.numel() > 0; }))
    return;
  if (launch_at_once(backend, application, shapes, results)) return;
  const std::vector<std::vector<int>> groups = split_outputs(*application.program, shapes);
  const std::optional<int> shared = shared_reduction(*application.program, groups);
  compiling_together([&] {
    if (groups.size() > 1 && !shared) return launch_in_turn(backend, application, groups, results);
    launch_hoisted(backend, application, shapes, shared.value_or(0), results);
  });
}

}  // namespace singe
