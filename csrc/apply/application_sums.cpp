// Elementwise outputs and sums from one pass, by the row strategy. The gradients of a tensor and of
// its bias, weight or scale are such.
#include "apply/application.h"
#include "backend/backend.h"
#include "plan/planner.h"
#include "program/rows.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

// Shorter rows, and those that are no whole packs, are read faster twice by the other strategies.
constexpr int64_t kShortestRow = 64, kRowMultiple = 8;
// That a thread has the registers for.
constexpr size_t kMostTensors = 8, kMostNodes = 128;

enum class Summing { kOtherwise, kEachRow, kEachColumn };

Summing summing_of(const Reducing& reducing, c10::IntArrayRef sizes) {
  const DimSet reduced = reducing.of_rank(sizes.size());
  const bool each_row = reduced[sizes.size() - 1];
  for (size_t dim = 0; dim + 1 < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && reduced[dim] == each_row) return Summing::kOtherwise;
  }
  return each_row ? Summing::kEachRow : Summing::kEachColumn;
}

bool fits_row_kernel(const Application& application, c10::IntArrayRef sizes,
                     c10::ArrayRef<Tensor> results) {
  const Program& program = *application.program;
  const auto lies_in_rows = [](const Tensor& tensor) {
    return tensor.dim() == 0 || tensor.size(-1) == 1 || tensor.stride(-1) <= 1;
  };
  const auto is_plain_or_sum = [&](const ProgramOutput& output) {
    return output.combiner == Combiner::none ||
           (output.combiner == Combiner::sum && program.nodes[output.node].dtype == DType::F32);
  };
  const auto is_tensor = [](const IValue* operand) { return operand->isTensor(); };
  const bool fits_registers =
      program.nodes.size() <= kMostNodes && program.row_steps <= kMostRowSteps / 2 &&
      std::ranges::count_if(application.operands, is_tensor) + results.size() <= kMostTensors;
  return sizes.size() >= 2 && c10::multiply_integers(sizes) > 0 && sizes.back() >= kShortestRow &&
         sizes.back() <= kLongestSummedRow && sizes.back() % kRowMultiple == 0 && fits_registers &&
         std::ranges::all_of(program.outputs, is_plain_or_sum) &&
         std::ranges::all_of(results, lies_in_rows) &&
         std::ranges::all_of(application.operands, [&](const IValue* operand) {
           return !operand->isTensor() || lies_in_rows(operand->toTensor());
         });
}

}  // namespace

bool evaluate_with_sums(const Application& whole, c10::ArrayRef<Group> groups,
                        c10::ArrayRef<Tensor> results) {
  const c10::Device device = results[0].device();
  const bool saves_a_pass =
      groups.size() > 1 || (groups[0].reduces && whole.program->row_steps > 0);
  Backend* backend = saves_a_pass ? backend_for(device) : nullptr;
  const auto is_alike = [&](const Group& group) {
    return same_sizes(group.sizes, groups[0].sizes);
  };
  if (!backend || !std::ranges::all_of(groups, is_alike)) return false;
  const c10::IntArrayRef sizes = c10::asIntArrayRefUnchecked(groups[0].sizes);
  if (!fits_row_kernel(whole, sizes, results)) return false;
  const Summing summing = summing_of(whole.reducing, sizes);
  if (summing == Summing::kOtherwise) return false;

  const auto& outputs = whole.program->outputs;
  std::vector<int> all(outputs.size());
  std::iota(all.begin(), all.end(), 0);
  Application application = applying(select(*whole.program, all), whole.operands, {});
  application.program = &with_sums_in_place(*application.program, summing == Summing::kEachRow);

  const int64_t length = sizes.back();
  const int64_t row_groups =
      summing_groups(c10::multiply_integers(sizes) / length, length, backend->target(device));
  Tensors written = results.vec();
  std::vector<int> summed;
  for (const int output : all) {
    if (outputs[output].combiner == Combiner::none) continue;
    if (summing == Summing::kEachRow) {
      Sizes kept = groups[0].sizes;
      kept.back() = 1;
      written[output] = results[output].view_symint(kept);
    } else {
      written[output] =
          allocate(dense_shape({row_groups, length}), at::kFloat, device).select(0, 0);
      summed.push_back(output);
    }
  }

  Problem problem = describe(application, sizes, written);
  problem.dims[0].role = Role::kRow;
  for (const int output : summed) {
    Operand& partials = problem.operands[application.operands.size() + output];
    partials.layout = Layout::kSummed;
    partials.view.extent = row_groups;
  }
  backend->solve(std::move(problem), device);
  for (const int output : summed) {
    const IValue partials = written[output].as_strided({row_groups, length}, {length, 1});
    evaluate({&summation(at::kFloat, results[output].scalar_type()), {&partials}, {{{0}}}},
             {row_groups, length}, results[output].view(length));
  }
  return true;
}

}  // namespace singe
