#include "backend/backend.h"
#include "ops/derivatives.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

// A 1-D empty tensor goes with any shape, as KV caches start from one.
bool is_placeholder(const Tensor& tensor) {
  return tensor.dim() == 1 && is_zero(tensor.sym_size(0));
}

struct Joined {
  TensorRefs inputs;
  int dim = 0;
  Sizes sizes = {0};

  explicit Joined(Arguments arguments) {
    for (const IValue& input : arguments[0].toListRef()) {
      SINGE_REQUIRE(input.toTensor().dim() > 0, "expected tensors of at least 1 dim, but tensors[",
                    inputs.size(), "] is 0-d");
      inputs.push_back(&input.toTensor());
    }
    SINGE_REQUIRE_AS(BadValue, !inputs.empty(), "expected at least one tensor, but got none");
    const auto first =
        std::ranges::find_if_not(inputs, [](const Tensor* t) { return is_placeholder(*t); });
    if (first == inputs.end()) return;
    const c10::SymIntArrayRef model = (*first)->sym_sizes();
    dim = wrap_dim(arguments[1].toInt(), model.size(), "dim");
    sizes.assign(model.begin(), model.end());
    for (auto input = first + 1; input != inputs.end(); ++input) {
      if (is_placeholder(**input)) continue;
      const c10::SymIntArrayRef own = (*input)->sym_sizes();
      for (size_t d = 0; d < model.size(); ++d) {
        SINGE_REQUIRE(own.size() == model.size() && (int(d) == dim || must_equal(own[d], model[d])),
                      "expected tensors[", input - inputs.begin(), "] to match shape ", model,
                      " except in dim ", dim, ", but got ", own);
      }
      sizes[dim] = checked_sum(sizes[dim], own[dim]);
    }
  }

  ScalarType dtype() const {
    ScalarType type = inputs[0]->scalar_type();
    for (const Tensor* input : inputs) {
      if (input->scalar_type() != type)
        type = scalar_type_of(promote(dtype_of(type), dtype_of(input->scalar_type())));
    }
    return type;
  }

  c10::MemoryFormat format() const {
    const c10::MemoryFormat format = inputs[0]->suggest_memory_format();
    const auto agrees = [&](const Tensor* input) {
      return input->suggest_memory_format() == format;
    };
    return format == c10::MemoryFormat::Contiguous || std::ranges::all_of(inputs, agrees)
               ? format
               : c10::MemoryFormat::Contiguous;
  }
};

// The copy of all inputs of one dtype. Where others lie between them, the output is concatenated
// too.
Problem describe(const Joined& joined, ScalarType type, const Tensor& out) {
  const Program& program = copy_program(type, out.scalar_type());
  const int rank = out.dim(), dim = rank - 1 - joined.dim;
  Problem problem = problem_over(program, out.sizes());
  Operand& source = problem.operands.emplace_back(program.inputs[0].dtype, Layout::kConcatenated);
  Operand& target = problem.operands.emplace_back(operand_of(out, program.outputs[0].dtype, rank));
  source.pieces.reserve(joined.inputs.size());

  const int64_t step = target.view.strides[dim] * out.element_size();
  c10::SmallVector<int64_t, 8> starts;
  int64_t start = 0, total = 0;
  for (const Tensor* input : joined.inputs) {
    const int64_t extent = input->numel() > 0 ? input->size(joined.dim) : 0;
    if (extent > 0 && input->scalar_type() == type) {
      source.pieces.push_back(view_of(*input, rank));
      total += source.pieces.back().extent = extent;
      starts.push_back(start);
    }
    start += extent;
  }
  problem.dims[dim] = {total, source.pieces.size() > 1 ? Role::kConcatenated : Role::kPlain};

  if (starts.back() + source.pieces.back().extent - starts[0] == total) {
    target.view.address += starts[0] * step;
  } else {
    target.layout = Layout::kConcatenated;
    for (size_t p = 0; p < starts.size(); ++p) {
      View& piece = target.pieces.emplace_back(target.view);
      piece.address += starts[p] * step;
      piece.extent = source.pieces[p].extent;
    }
  }
  if (source.pieces.size() == 1) source.layout = Layout::kStrided, source.view = source.pieces[0];
  return problem;
}

void concat(Call& call) {
  const Joined joined(call.arguments);
  const c10::Device device = common_device(joined.inputs);
  ScalarType type = joined.dtype();
  if (const Tensor* out = call.destination()) {
    SINGE_REQUIRE_AS(BadType, c10::canCast(type, out->scalar_type()), "the result is ",
                     name_of(type), ", which can't be cast to the dtype of out, ",
                     name_of(out->scalar_type()));
    type = out->scalar_type();
  }
  const Tensor out =
      call.result(dense_shape(joined.sizes, joined.format()), type, device, {joined.inputs});

  const auto solve = [&](Backend& backend) {
    c10::SmallVector<ScalarType, 4> done;
    for (const Tensor* input : joined.inputs) {
      if (input->numel() == 0 || std::ranges::count(done, input->scalar_type())) continue;
      backend.solve(describe(joined, done.emplace_back(input->scalar_type()), out), device);
    }
  };
  solve_or_decompose(device, solve, [&] {
    Tensors converted;
    for (const Tensor* input : joined.inputs) converted.push_back(input->to(type));
    out.copy_(at::cat(converted, joined.dim));
  });
}

// Each gradient is a view of the incoming one, which costs nothing.
Derivative derive_concat(Arguments arguments, const TensorFlags&) {
  const Joined joined(arguments);
  std::vector<std::pair<std::optional<SymInt>, ScalarType>> pieces;
  for (const Tensor* input : joined.inputs) {
    pieces.emplace_back(
        is_placeholder(*input) ? std::nullopt : std::optional(input->sym_size(joined.dim)),
        input->scalar_type());
  }
  const auto backward = [pieces, dim = joined.dim](const Tensors&, const Tensors& gradients,
                                                   const TensorFlags& wanted) {
    Tensors results;
    SymInt start = 0;
    for (const auto& [extent, dtype] : pieces) {
      Tensor piece;
      if (wanted[results.size()]) {
        piece =
            extent ? gradients[0].narrow_symint(dim, start, *extent) : gradients[0].new_zeros({0});
        piece = in_dtype(piece, dtype);
      }
      results.push_back(piece);
      start += extent.value_or(0);
    }
    return results;
  };
  const auto forward = [dim = arguments[1]](const Tensors& inputs, Tensors tangents) {
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (!tangents[index].defined())
        tangents[index] = inputs[index].new_zeros({}).expand_as(inputs[index]);
    }
    return call_op("concat", {tangents, dim});
  };
  return {{}, backward, forward};
}

}  // namespace

void define_concat(Registry& registry) {
  registry.define_with_out(
      {"concat", "", "Tensor[] tensors, int dim=0", "Tensor", concat, derive_concat});
}

}  // namespace singe
