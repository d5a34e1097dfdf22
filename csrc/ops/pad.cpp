// `pad`, and its transpose for the modes that copy an element to several places.
#include "backend/backend.h"
#include "ops/derivatives.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

constexpr std::string_view kModes[] = {"constant", "reflect", "replicate", "circular"};
// Two of them can be added, and one negated, in 64 bits.
constexpr int64_t kLargestAmount = int64_t(1) << 62;

// The arguments `pad` and `mode`. Index 0 is the last dim, as in both F.pad and a Problem.
struct Padding {
  std::vector<SymInt> amounts;
  Border border;

  explicit Padding(Arguments arguments) : amounts(arguments[1].toSymIntVector()) {
    const int64_t rank = arguments[0].toTensor().dim();
    SINGE_REQUIRE(amounts.size() % 2 == 0 && dims() <= rank,
                  "expected two amounts in pad for each of at most ", rank, " dims, but got ",
                  amounts.size());
    for (const SymInt& amount : amounts) {
      const int64_t known = amount.maybe_as_int().value_or(0);
      SINGE_REQUIRE(-kLargestAmount <= known && known <= kLargestAmount,
                    "expected amounts of at most 2^62 either way in pad, but got ", known);
    }
    const std::string& mode = arguments[2].toStringRef();
    const auto found = std::ranges::find(kModes, mode);
    SINGE_REQUIRE_AS(Unsupported, found != std::end(kModes),
                     "expected mode 'constant', 'reflect', 'replicate' or 'circular', but got '",
                     mode, "'");
    border = static_cast<Border>(found - kModes);
  }

  int dims() const { return amounts.size() / 2; }
  const SymInt& before(int index) const { return amounts[2 * index]; }
  const SymInt& after(int index) const { return amounts[2 * index + 1]; }
  SymInt cropped(int index, const SymInt& size) const {
    return checked_sum(checked_sum(size, before(index).min(0)), after(index).min(0));
  }

  // The size that dim `index` grows to.
  SymInt padded(int index, const SymInt& size) const {
    const SymInt grown = checked_sum(checked_sum(size, before(index)), after(index));
    const SymInt widest = before(index).max(after(index));
    const auto require = [&](const c10::SymBool& condition, const char* rule) {
      SINGE_REQUIRE(condition, "expected ", rule, " in mode '", kModes[static_cast<int>(border)],
                    "', but got (", before(index), ", ", after(index), ") for dim ", -1 - index,
                    " of size ", size);
    };
    if (border == Border::kConstant || border == Border::kCircular) {
      require(cropped(index, size).sym_ge(0), "pad to crop no more than there is");
    } else {
      require(size.sym_ge(1).sym_and(grown.sym_ge(1)), "at least one element before and after pad");
    }
    if (border == Border::kReflect) require(widest.sym_lt(size), "pad smaller than the size");
    if (border == Border::kCircular)
      require(widest.sym_le(cropped(index, size)), "pad to wrap at most once");
    return grown;
  }

  // For each place along padded dim `index`, the element of the source that it copies.
  Tensor sources(int index, const SymInt& size, c10::Device device) const {
    const Tensor at =
        at::arange(padded(index, size), at::dtype(at::kLong).device(device)) - before(index);
    if (border == Border::kReplicate) return at.clamp(0, size - 1);
    if (border == Border::kReflect) return (at.abs() - (size - 1)).abs().neg() + (size - 1);
    const SymInt first = (-before(index)).max(0);
    return (at - first).remainder(cropped(index, size).max(1)) + first;
  }
};

// Either op, as a copy from `x` to `out`.
Problem describe(const Padding& padding, Layout layout, const Program& program, const Tensor& x,
                 const Tensor& out) {
  Problem problem = problem_over(program, out.sizes());
  Operand& source = problem.operands.emplace_back(operand_of(x, program.inputs[0].dtype, x.dim()));
  problem.operands.push_back(operand_of(out, program.outputs[0].dtype, x.dim()));
  source.border = padding.border;
  for (int d = 0; d < padding.dims(); ++d) {
    int64_t before = padding.before(d).expect_int(), size = x.size(x.dim() - 1 - d);
    if (before == 0 && padding.after(d) == 0) continue;
    if (padding.border == Border::kCircular && layout == Layout::kPadded) {
      // It wraps around what is left after cropping.
      source.view.address +=
          std::max<int64_t>(-before, 0) * source.view.strides[d] * x.element_size();
      size = padding.cropped(d, size).expect_int();
      before = std::max<int64_t>(before, 0);
    }
    problem.dims[d] = {problem.dims[d].size, Role::kPadded, before, size};
    source.layout = layout;
  }
  return problem;
}

// As bits, since ATen's kernels lack many of the dtypes that only move.
Tensor pad_portably(const Padding& padding, const Tensor& x, const at::Scalar& value) {
  const ScalarType type = x.scalar_type();
  if (padding.border == Border::kConstant) {
    // The value is a number of `type`, or 0 for an opaque one.
    const Tensor source = is_opaque(type) ? x.view(movable_as(type)) : x;
    return viewed_as(at::constant_pad_nd_symint(source, padding.amounts, value), type);
  }
  Tensor result = viewed_as(x, movable_as(type));
  for (int d = 0; d < padding.dims(); ++d) {
    result = result.index_select(-1 - d, padding.sources(d, x.sym_size(-1 - d), x.device()));
  }
  return viewed_as(result, type);
}

void pad(Call& call) {
  const Tensor& x = call.tensor(0);
  const Padding padding(call.arguments);
  const bool constant = padding.border == Border::kConstant;
  const at::Scalar value =
      call.arguments[3].isNone() ? at::Scalar(0) : call.arguments[3].toScalar();
  SINGE_REQUIRE(constant || value.equal(0), "expected no value outside mode 'constant', but got ",
                call.arguments[3]);
  require_fits(value, x.scalar_type(), "value");

  Sizes sizes(x.sym_sizes());
  for (int d = 0; d < padding.dims(); ++d)
    sizes[x.dim() - 1 - d] = padding.padded(d, sizes[x.dim() - 1 - d]);
  // torch clones a view when it only crops, which keeps the order of any strides.
  const bool crops = std::ranges::all_of(padding.amounts,
                                         [](const SymInt& n) { return SINGE_KNOWN(n.sym_le(0)); });
  const Shape shape = !constant ? dense_shape(std::move(sizes))
                      : crops   ? shape_like(x.as_strided_symint(sizes, x.sym_strides()))
                                : dense_shape(std::move(sizes), x.suggest_memory_format());
  const Tensor out = call.result(shape, x.scalar_type(), common_device({&x}), {{&x}});
  const auto describe_pad = [&] {
    Problem problem =
        describe(padding, Layout::kPadded, copy_program(x.scalar_type(), x.scalar_type()), x, out);
    problem.operands[0].bits = bits_of(value, x.scalar_type());
    return problem;
  };
  produce(out, describe_pad, [&] { return pad_portably(padding, x, value); });
}

// Takes the gradient of a pad's result, and that pad's own `pad` and `mode`.
void pad_backward(Call& call) {
  const Tensor& gradient = call.tensor(0);
  const Padding padding(call.arguments);
  const DType dtype = dtype_of(gradient.scalar_type());
  SINGE_REQUIRE(padding.border != Border::kConstant && is_in(dtype, kDifferentiable),
                "expected a gradient of a pad that is not constant");
  Sizes sizes(gradient.sym_sizes());
  for (int d = 0; d < padding.dims(); ++d) {
    SymInt& size = sizes[gradient.dim() - 1 - d];
    size = checked_sum(checked_sum(size, -padding.before(d)), -padding.after(d));
    padding.padded(d, size);  // for its checks
    SINGE_REQUIRE(padding.border != Border::kCircular || padding.cropped(d, size) == size,
                  "expected a circular pad that does not crop");
  }
  const Tensor out = call.result(dense_shape(sizes), gradient.scalar_type(),
                                 common_device({&gradient}), {{&gradient}});
  const auto sum_portably = [&] {
    Tensor result = gradient.to(scalar_type_of(computed(dtype)));
    for (int d = 0; d < padding.dims(); ++d) {
      Sizes unpadded(result.sym_sizes());
      const SymInt& size = unpadded[out.dim() - 1 - d] = out.sym_size(-1 - d);
      result = result.new_zeros_symint(unpadded).index_add(
          -1 - d, padding.sources(d, size, out.device()), result);
    }
    return result;
  };
  produce(
      out,
      [&] {
        return describe(padding, Layout::kPadGradient, conversion(dtype, dtype), gradient, out);
      },
      sum_portably);
}

Derivative derive_pad(Arguments arguments, const TensorFlags&) {
  const Padding padding(arguments);
  const torch::jit::Stack without_value = {arguments[0], arguments[1], arguments[2], IValue()};
  return linear_derivative(
      "pad", without_value, [padding, mode = arguments[2]](const Tensor& gradient) {
        std::vector<SymInt> undone, grown, uncropped;
        for (const SymInt& amount : padding.amounts) {
          undone.push_back(-amount);
          grown.push_back(amount.max(0));
          uncropped.push_back(-amount.min(0));
        }
        if (padding.border == Border::kConstant) return pad_with_zeros(gradient, undone);
        const bool crops_first =
            padding.border == Border::kCircular && !same_sizes(grown, padding.amounts);
        const c10::SymIntArrayRef amounts = crops_first ? grown : padding.amounts;
        const Tensor summed = call_op("_pad_backward", {gradient, amounts, mode})[0];
        return crops_first ? pad_with_zeros(summed, uncropped) : summed;
      });
}

Derivative derive_pad_backward(Arguments arguments, const TensorFlags&) {
  return linear_derivative("_pad_backward", arguments,
                           [pad = arguments[1], mode = arguments[2]](const Tensor& gradient) {
                             return call_op("pad", {gradient, pad, mode, IValue()})[0];
                           });
}

}  // namespace

void define_pad(Registry& registry) {
  registry.define_with_out({"pad", "",
                            "Tensor x, SymInt[] pad, str mode=\"constant\", Scalar? value=None",
                            "Tensor", pad, derive_pad});
  registry.define({"_pad_backward", "", "Tensor gradient, SymInt[] pad, str mode", "Tensor",
                   pad_backward, derive_pad_backward});
}

}  // namespace singe
