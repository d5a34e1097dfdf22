// Programs that a kernel runs while it holds a row. Beside any number of reductions along the row,
// it can sum over rows, as the gradient of a weight or a bias needs.
#include <bit>

#include "apply/launches.h"
#include "plan/planner.h"
#include "program/device_code.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

using Flags = c10::SmallVector<bool, 8>;

// The reductions whose results the elements read in turn. They gain the most from a held row.
Flags find_reused(const Program& program, const Shapes& shapes, const Sizes& box) {
  Flags reused(program.reductions.size());
  for (const ProgramReduction& reduction : program.reductions) {
    for (const int earlier : reduction.direct.reductions) reused[earlier] = true;
  }
  for (size_t index = 0; index < program.outputs.size(); ++index) {
    const ProgramOutput& output = program.outputs[index];
    if (output.finishes_reduction() || !same_sizes(shapes.outputs[index], box)) continue;
    for (const int reduction : output.direct.reductions) reused[reduction] = true;
  }
  return reused;
}

// The dims of the first reduction that is reused, or else the last dim.
DimMask find_row_dims(const Program& program, const Shapes& shapes, const Flags& reused) {
  const size_t first = std::ranges::find(reused, true) - reused.begin();
  if (first == reused.size()) return 1;
  const DimMask dims = program.node_of(program.reductions[first]).payload;
  const DimMask varying = dims & varying_dims(shapes.reductions[first]);
  return varying ? varying : dims & -dims;
}

bool is_along_row(const Program& program, const Node& node, const Sizes& argument, const Sizes& box,
                  DimMask row) {
  // A row's dims are walked in memory order, which is not that of positions.
  if (traits(node.op).typing == Typing::kArgReduction && !std::has_single_bit(row)) return false;
  for (DimMask rest = row; rest; rest &= rest - 1) {
    if (size_along(argument, rest & -rest) != size_along(box, rest & -rest)) return false;
  }
  return combines_in_rows(program, node) && (node.payload & (varying_dims(argument) | row)) == row;
}

// Makes the dims of `row` the first, in the order of the largest operand.
void lead_with_row(Problem& problem, DimMask row) {
  for (DimMask rest = row; rest; rest &= rest - 1)
    problem.dims[std::countr_zero(rest)].role = Role::kRow;
  if (row == 1) return;
  const auto bytes_of = [&](const Operand& operand) { return footprint(problem, operand); };
  const Operand& largest = *std::ranges::max_element(problem.operands, {}, bytes_of);
  // As unsigned, a stride of 0 minus 1 sorts last.
  const auto pace = [&](int dim) {
    const bool is_in_row = row >> dim & 1;
    return std::pair(!is_in_row, is_in_row && largest.moves_packs()
                                     ? uint64_t(largest.view.strides[dim] - 1)
                                     : 0);
  };
  reorder(problem, order_by(problem.rank(), pace));
}

// Its outputs must do no more than convert it, since a second launch finishes it.
bool sums_over_rows(const Program& program, int index, const Sizes& argument, const Sizes& box) {
  const NodeId id = program.reductions[index].node;
  const Node& node = program.nodes[id];
  const auto only_converts = [&](const ProgramOutput& output) {
    const Node& last = program.nodes[output.node];
    return !std::ranges::count(output.direct.reductions, index) || output.node == id ||
           (last.op == Op::cast && last.args[0] == id);
  };
  return node.op == Op::sum && node.dtype == DType::F32 && same_sizes(argument, box) &&
         !(node.payload & 1) && std::ranges::all_of(program.outputs, only_converts);
}

bool lies_in_rows(const Tensor& tensor) {
  return tensor.dim() == 0 || tensor.size(-1) == 1 || tensor.stride(-1) <= 1;
}

// How many rows a block must hold to read a pack's worth of each operand that lies across them.
int64_t rows_read_together(const Application& application) {
  int64_t rows = 1;
  for (const IValue* operand : application.operands) {
    if (operand->isTensor() && !lies_in_rows(operand->toTensor()))
      rows = std::max<int64_t>({rows, 2, kPackBytes / operand->toTensor().element_size()});
  }
  return rows;
}

// Whether holding the last dim beats a launch for each reduction that is not reused. Only rows
// that `are_reused` anyway are worth gathering from an operand that lies across them.
bool saves_a_pass(const Application& application, c10::IntArrayRef box,
                  c10::ArrayRef<Tensor> results, bool are_reused) {
  // Shorter rows, and those that are no whole packs, are read faster twice by the other strategies.
  constexpr int64_t kShortestRow = 64, kRowMultiple = 8;
  // That a thread has the registers for.
  constexpr size_t kMostTensors = 8, kMostNodes = 128;

  const Program& program = *application.program;
  const int64_t rows = rows_read_together(application);
  const auto is_tensor = [](const IValue* operand) { return operand->isTensor(); };
  const bool fits_registers =
      program.nodes.size() <= kMostNodes && program.reductions.size() <= kMostRowReductions / 2 &&
      std::ranges::count_if(application.operands, is_tensor) + results.size() <= kMostTensors;
  return box.size() >= 2 && box.back() >= kShortestRow && box.back() * rows <= kLongestSummedRow &&
         box.back() % kRowMultiple == 0 && fits_registers && (rows == 1 || are_reused) &&
         std::ranges::all_of(results, lies_in_rows);
}

// Each row group leaves a row of partial sums, and a small reduction adds those up.
bool launch_with_sums(Backend& backend, const Application& whole, const std::vector<int>& sums,
                      const Sizes& box, c10::ArrayRef<Tensor> results) {
  // With fewer rows to each, the partial sums cost about as much as reading the rows again.
  constexpr int64_t kFewestRowsOfResult = 16;

  const Program& program = *whole.program;
  const c10::Device device = results[0].device();
  DimMask common = ~DimMask(0);
  for (const int sum : sums) common &= program.node_of(program.reductions[sum]).payload;
  const c10::IntArrayRef sizes = c10::asIntArrayRefUnchecked(box);
  Sizes partial_sizes = reduced(box, common);
  const int64_t length = sizes.back();
  const int64_t kept = c10::multiply_integers(c10::asIntArrayRefUnchecked(partial_sizes)) / length;
  const int64_t rows = c10::multiply_integers(sizes) / length / kept;
  const int64_t together = rows_read_together(whole);
  if (kept > 1 && (rows < kFewestRowsOfResult || together > 1)) return false;
  if (box.size() >= sizeof(DimMask) * 8) return false;
  // Rows that share a sector go by at the same time.
  const int64_t groups = round_up(summing_groups(rows, length, kept, backend.target(device)),
                                  together > 1 ? together * kSector / kPackBytes : 1);
  partial_sizes.insert(partial_sizes.begin(), groups);

  Tensors written = results.vec();
  std::vector<std::pair<int, IValue>> partials;
  for (int index = 0; const ProgramOutput& output : program.outputs) {
    if (output.finishes_reduction() && std::ranges::count(sums, output.direct.reductions[0])) {
      partials.emplace_back(index, allocate(dense_shape(partial_sizes), at::kFloat, device));
      written[index] = partials.back().second.toTensor().select(0, 0);
    }
    ++index;
  }

  Problem problem =
      describe({&with_terms_as_outputs(program, sums), whole.operands}, sizes, written);
  lead_with_row(problem, 1);
  for (const auto& [output, _] : partials) {
    Operand& operand = problem.operands[problem.inputs().size() + output];
    operand.layout = Layout::kSummed;
    operand.view.extent = groups * kept;
  }
  backend.solve(std::move(problem), device);
  for (const auto& [output, terms] : partials) {
    const int sum = program.outputs[output].direct.reductions[0];
    const DimMask dims = program.node_of(program.reductions[sum]).payload | DimMask(1)
                                                                                << box.size();
    const Application total = {&summation(at::kFloat, results[output].scalar_type(), dims, true),
                               {&terms}};
    const Shapes shapes(total);
    launch(backend, total, shapes, results[output].view_symint(shapes.outputs[0]));
  }
  return true;
}

}  // namespace

bool launch_by_rows(Backend& backend, const Application& application, const Shapes& shapes,
                    const Sizes& box, c10::ArrayRef<Tensor> results, bool has_single_pass) {
  const Program& program = *application.program;
  const c10::IntArrayRef sizes = c10::asIntArrayRefUnchecked(box);
  const Flags reused = find_reused(program, shapes, box);
  const DimMask row = find_row_dims(program, shapes, reused);
  if (!(row & last_dims(box.size())) || c10::multiply_integers(sizes) == 0) return false;

  std::vector<int> sums;
  for (int index = 0; index < std::ssize(program.reductions); ++index) {
    const Sizes& argument = shapes.reductions[index];
    if (is_along_row(program, program.node_of(program.reductions[index]), argument, box, row))
      continue;
    if (reused[index] || !sums_over_rows(program, index, argument, box)) return false;
    sums.push_back(index);
  }
  const bool are_reused = !has_single_pass && std::ranges::count(reused, true);
  const bool is_optional = !sums.empty() || !are_reused;
  if (is_optional && (row != 1 || !saves_a_pass(application, sizes, results, are_reused)))
    return false;
  if (!sums.empty()) {
    bool done = false;
    compiling_together([&] { done = launch_with_sums(backend, application, sums, box, results); });
    return done;
  }

  Problem problem = describe(application, sizes, results);
  lead_with_row(problem, row);
  if (!suits_row_strategy(problem, backend.target(results[0].device()))) return false;
  backend.solve(std::move(problem), results[0].device());
  return true;
}

}  // namespace singe
