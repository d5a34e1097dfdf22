// The ops that copy one view of a tensor.
#include "apply/application.h"
#include "backend/backend.h"
#include "ops/derivatives.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

void materialize(Call& call, const Tensor& view) {
  const Shape shape = dense_shape(Sizes(view.sym_sizes()));
  copy_into(call.result(shape, view.scalar_type(), common_device({&view}), {{&view}, true}), view);
}

void require_rank(const Tensor& x, int rank, const char* dims) {
  SINGE_REQUIRE(x.dim() == rank, "expected x of shape ", dims, ", but got ", x.sym_sizes());
}

std::vector<int64_t> permutation(const Tensor& x, const IValue& dims) {
  std::vector<int64_t> order = dims.toIntVector();
  SINGE_REQUIRE(std::ssize(order) == x.dim(), "expected ", x.dim(), " dims for x of shape ",
                x.sym_sizes(), ", but got ", dims);
  std::vector<bool> seen(order.size());
  for (int64_t& dim : order) {
    dim = wrap_dim(dim, x.dim(), "dims");
    SINGE_REQUIRE(!seen[dim], "expected each dim once in dims, but got ", dims);
    seen[dim] = true;
  }
  return order;
}

Derivative derive_permute(Arguments arguments, const TensorFlags&) {
  const std::vector<int64_t> order = permutation(arguments[0].toTensor(), arguments[1]);
  std::vector<int64_t> inverse(order.size());
  for (size_t dim = 0; dim < order.size(); ++dim) inverse[order[dim]] = dim;
  return linear_derivative("permute", arguments,
                           [inverse](const Tensor& gradient) { return gradient.permute(inverse); });
}

void transpose(Call& call) {
  const Tensor& x = call.tensor(0);
  materialize(call, x.transpose(wrap_dim(call.arguments[1].toInt(), x.dim(), "dim0"),
                                wrap_dim(call.arguments[2].toInt(), x.dim(), "dim1")));
}

Derivative derive_transpose(Arguments arguments, const TensorFlags&) {
  return linear_derivative("transpose", arguments,
                           [a = arguments[1].toInt(), b = arguments[2].toInt()](
                               const Tensor& gradient) { return gradient.transpose(a, b); });
}

void slice(Call& call) {
  const Tensor& x = call.tensor(0);
  const c10::SymIntArrayRef whole = x.sym_sizes();
  const std::vector<SymInt> starts = call.arguments[1].toSymIntVector(),
                            sizes = call.arguments[2].toSymIntVector();
  SINGE_REQUIRE(starts.size() == whole.size() && sizes.size() == whole.size(), "expected ",
                whole.size(), " starts and sizes for x of shape ", whole, ", but got ",
                starts.size(), " and ", sizes.size());
  Tensor box = x;
  for (size_t dim = 0; dim < whole.size(); ++dim) {
    const SymInt &start = starts[dim], &size = sizes[dim];
    SINGE_REQUIRE(
        start.sym_ge(0).sym_and(size.sym_ge(0)).sym_and(size.sym_le(whole[dim] - start.max(0))),
        "expected a box inside x, but got start ", start, " and size ", size, " in dim ", dim,
        " of size ", whole[dim]);
    if (!known_equal(size, whole[dim])) box = box.slice_symint(dim, start, start + size);
  }
  materialize(call, box);
}

Derivative derive_slice(Arguments arguments, const TensorFlags&) {
  const Tensor& x = arguments[0].toTensor();
  const std::vector<SymInt> starts = arguments[1].toSymIntVector(),
                            sizes = arguments[2].toSymIntVector();
  std::vector<SymInt> pad;
  for (int dim = x.dim(); dim-- > 0;)
    pad.insert(pad.end(), {starts[dim], x.sym_size(dim) - starts[dim] - sizes[dim]});
  return linear_derivative("slice", arguments,
                           [pad](const Tensor& gradient) { return pad_with_zeros(gradient, pad); });
}

// Both sides as a box of five dims; `x` stands still along the repeats. L2 serves those: storing
// one load to 8 places was 5% slower on an H100.
Problem describe_repeat(const Tensor& x, const Tensor& out, int64_t repeats) {
  const Program& program = copy_program(x.scalar_type(), x.scalar_type());
  Problem problem = problem_over(program, {x.size(0), x.size(1), repeats, x.size(2), x.size(3)});
  for (const Tensor* tensor : {&x, &out}) {
    Dims& strides =
        problem.operands.emplace_back(operand_of(*tensor, program.inputs[0].dtype, 4)).view.strides;
    const int64_t head = strides[2];
    strides.push_back(strides[3]);
    strides[3] = tensor == &x ? head : head * repeats;
    strides[2] = tensor == &x ? 0 : head;
  }
  return problem;
}

void repeat_kv(Call& call) {
  const Tensor& x = call.tensor(0);
  const SymInt repeats = call.arguments[1].toSymInt();
  require_rank(x, 4, "[batch, heads, length, head size]");
  SINGE_REQUIRE(repeats.sym_ge(1), "expected n_rep of at least 1, but got ", repeats);
  Sizes sizes(x.sym_sizes());
  sizes[1] = checked_product(sizes[1], repeats);
  const Tensor out =
      call.result(dense_shape(std::move(sizes)), x.scalar_type(), common_device({&x}), {{&x}});
  produce(
      out, [&] { return describe_repeat(x, out, repeats.expect_int()); },
      [&] { return x.unsqueeze(2).expand_symint({-1, -1, repeats, -1, -1}).flatten(1, 2); });
}

Derivative derive_repeat_kv(Arguments arguments, const TensorFlags&) {
  constexpr DimMask kRepeats = 0b100;  // of [batch, heads, repeats, length, head size]
  const Sizes split = {arguments[0].toTensor().sym_size(1), arguments[1].toSymInt()};
  return linear_derivative("repeat_kv", arguments, [split](const Tensor& gradient) {
    return sum_over(gradient.unflatten_symint(1, split), kRepeats, false, gradient.scalar_type());
  });
}

// Rows side by side are the same bytes as rows one after another, so only the shape changes.
void pack_downsample_2d(Call& call) {
  const Tensor& x = call.tensor(0);
  const SymInt factor = call.arguments[1].toSymInt();
  require_rank(x, 2, "[rows, cols]");
  SINGE_REQUIRE(factor.sym_ge(1), "expected a factor of at least 1, but got ", factor);
  SINGE_REQUIRE((x.sym_size(0) % factor).sym_eq(0), "expected a factor that divides the ",
                x.sym_size(0), " rows of x, but got ", factor);
  const SymInt rows = x.sym_size(0) / factor;
  const Shape shape = dense_shape({rows, checked_product(x.sym_size(1), factor)});
  const Tensor out = call.result(shape, x.scalar_type(), common_device({&x}), {{&x}});
  const auto describe_pack = [&] {
    const Sizes split = {rows, factor, x.sym_size(1)};
    return describe_copy(out.view_symint(split), x.view_symint(split));
  };
  produce(out, describe_pack, [&] { return x.reshape_symint(shape.sizes); });
}

Derivative derive_pack(Arguments arguments, const TensorFlags&) {
  const Sizes sizes(arguments[0].toTensor().sym_sizes());
  return linear_derivative("pack_downsample_2d", arguments, [sizes](const Tensor& gradient) {
    const bool is_dense = gradient.is_contiguous_or_false();
    return (is_dense ? gradient : call_op("materialize", {gradient})[0]).view_symint(sizes);
  });
}

void copy(Call& call) {
  const Tensor &dst = call.tensor(0), &src = call.tensor(1);
  SINGE_REQUIRE(at::is_expandable_to(src.sym_sizes(), dst.sym_sizes()),
                "expected src to broadcast to the shape ", dst.sym_sizes(), " of dst, but got ",
                src.sym_sizes());
  const c10::Device device = is_host_scalar(src) ? dst.device() : common_device({&dst, &src});
  copy_into(call.result({Sizes(dst.sym_sizes()), {}}, dst.scalar_type(), device, {{&src}, true}),
            src);
}

Derivative derive_copy(Arguments arguments, const TensorFlags&) {
  const Tensor& src = arguments[1].toTensor();
  const auto backward = [sizes = Sizes(src.sym_sizes()), dtype = src.scalar_type()](
                            const Tensors&, const Tensors& gradients, const TensorFlags& wanted) {
    const Tensor& gradient = gradients[0];
    Tensors results = {wanted[0] ? at::zeros_like(gradient) : Tensor(), {}};
    if (wanted[1] && same_sizes(sizes, gradient.sym_sizes())) {
      results[1] = in_dtype(gradient, dtype);
    } else if (wanted[1]) {
      results[1] = sum_over(gradient, repeated_dims(sizes, gradient.sym_sizes()), true, dtype)
                       .view_symint(sizes);
    }
    return results;
  };
  const auto forward = [](const Tensors& inputs, const Tensors& tangents) -> Tensors {
    if (!tangents[1].defined()) return {at::zeros_like(inputs[0])};
    return call_op(
        "cast", {tangents[1].to(inputs[0].device()).expand_as(inputs[0]), inputs[0].scalar_type()});
  };
  return {{}, backward, forward};
}

}  // namespace

void define_copies(Registry& registry) {
  const auto define = [&](const char* name, const char* options, auto run, auto derive) {
    registry.define_with_out({name, "", std::string("Tensor x") + options, "Tensor", run, derive});
  };
  define("repeat_kv", ", SymInt n_rep", repeat_kv, derive_repeat_kv);
  define("transpose", ", int dim0=-2, int dim1=-1", transpose, derive_transpose);
  define("slice", ", SymInt[] starts, SymInt[] sizes", slice, derive_slice);
  define("pack_downsample_2d", ", SymInt factor", pack_downsample_2d, derive_pack);
  define(
      "permute", ", int[] dims",
      [](Call& call) {
        materialize(call, call.tensor(0).permute(permutation(call.tensor(0), call.arguments[1])));
      },
      derive_permute);
  define(
      "materialize", "", [](Call& call) { materialize(call, call.tensor(0)); },
      [](Arguments arguments, const TensorFlags&) {
        return linear_derivative("materialize", arguments, std::identity());
      });
  registry.define({"copy_", "", "Tensor(a!) dst, Tensor src", "Tensor(a!)", copy, derive_copy,
                   [](Arguments arguments) { return Tensors{arguments[1].toTensor()}; },
                   Writes::kGiven});
}

}  // namespace singe
