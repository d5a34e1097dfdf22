#include "apply/launches.h"

#include <bit>

#include "plan/planner.h"
#include "program/gathers.h"
#include "program/single_pass.h"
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

// The reductions of a program that one reducing kernel can run over `box`, or else none.
std::span<const int> single_pass_over(const Program& program, const Shapes& shapes,
                                      const Sizes& box) {
  // Most programs are told apart without the time of a look-up.
  static constexpr int kFirst[] = {0};
  if (program.reductions.size() == 1 && program.outputs.size() == 1 &&
      is_finished(program.outputs[0]))
    return kFirst;
  if (std::ranges::none_of(program.outputs, is_finished)) return {};

  const std::optional<SinglePass>& pass = as_single_pass(program);
  const auto fills_box = [&](int index) { return same_sizes(shapes.reductions[index], box); };
  if (!pass || !pass->saves_reading || !std::ranges::all_of(pass->reductions, fills_box)) return {};
  return pass->reductions;
}

bool launch_at_once(Backend& backend, const Application& application, const Shapes& shapes,
                    c10::ArrayRef<Tensor> results) {
  const Program& program = *application.program;
  if (!shares_one_box(program, shapes)) return false;
  const Sizes& box = box_of(program, shapes, 0);
  if (program.reductions.empty()) {
    backend.solve(describe(application, c10::asIntArrayRefUnchecked(box), results),
                  results[0].device());
    return true;
  }
  const std::span<const int> reductions = single_pass_over(program, shapes, box);
  if (reductions.empty()) return launch_by_rows(backend, application, shapes, box, results, false);
  const bool is_lone = program.reductions.size() == 1 && program.outputs.size() == 1;
  if (!is_lone && launch_by_rows(backend, application, shapes, box, results, true)) return true;

  // An arg-reduction is the one that needs positions.
  const auto node_of = [&](int index) { return program.node_of(program.reductions[index]); };
  const int leading =
      std::ranges::max(reductions, {}, [&](int index) { return traits(node_of(index).op).typing; });
  Problem problem = describe_reducing(application, box, node_of(leading), results);
  if (std::ranges::any_of(program.outputs, is_mapped) && !maps_well_while_reducing(problem))
    return false;
  backend.solve(std::move(problem), results[0].device());
  return true;
}

}  // namespace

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

bool shares_one_box(const Program& program, const Shapes& shapes) {
  for (size_t index = 1; index < program.outputs.size(); ++index) {
    if (!same_sizes(box_of(program, shapes, index), box_of(program, shapes, 0))) return false;
  }
  return true;
}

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

Problem describe_reducing(const Application& application, const Sizes& box, const Node& reduction,
                          c10::ArrayRef<Tensor> results) {
  Problem problem = describe(application, c10::asIntArrayRefUnchecked(box), results);
  int64_t position = traits(reduction.op).typing == Typing::kArgReduction;
  for (int d = 0; d < problem.rank(); ++d) {
    if (!(reduction.payload >> d & 1)) continue;
    Dim& dim = problem.dims[d];
    dim.role = Role::kReduced;
    dim.position = std::exchange(position, position * dim.size);
  }
  if (reduction.op == Op::norm) problem.order = application.order_of(reduction);
  return problem;
}

void launch(Backend& backend, const Application& application, const Shapes& shapes,
            c10::ArrayRef<Tensor> results) {
  if (std::ranges::none_of(results, [](const Tensor& result) { return result.numel() > 0; }))
    return;
  if (launch_at_once(backend, application, shapes, results)) return;
  compiling_together([&] { launch_in_passes(backend, application, shapes, results); });
}

}  // namespace singe
