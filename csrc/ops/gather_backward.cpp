// The transpose of a gather, as an op.
#include "apply/scatter.h"
#include "program/gathers.h"
#include "support/memo.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

Scatter scatter_of(Arguments arguments) {
  Sizes sizes;
  for (const IValue& size : arguments[3].toListRef()) sizes.push_back(size.toSymInt());
  const int64_t from_end = -arguments[2].toInt();
  SINGE_REQUIRE_AS(BadIndex, from_end >= 1 && from_end <= std::ssize(sizes),
                   "expected a negative dim of the shape ", c10::SymIntArrayRef(sizes),
                   ", but got ", -from_end);
  require_rank_within_limit(sizes.size());
  return {arguments[0].toTensor(), arguments[1].toTensor(), std::move(sizes),
          DimMask(1) << (from_end - 1), arguments[4].toBool()};
}

void check(const Scatter& s) {
  require_category("a gradient", dtype_of(s.terms.scalar_type()), kDifferentiable);
  require_index_dtype(dtype_of(s.index.scalar_type()));
  for (const SymInt& size : s.sizes)
    SINGE_REQUIRE(size.sym_ge(0), "expected sizes of at least 0, but got ", size);
  require_sizes(s.terms, gathered_sizes(s.sizes, s.index.sym_sizes(), s.dim), "terms");
}

void gather_backward(Call& call) {
  const Scatter s = scatter_of(call.arguments);
  check(s);
  const TensorRefs sources = {&s.terms, &s.index};
  const c10::Device device = common_device(sources);
  scatter_into(call.result(table_shape(s), s.terms.scalar_type(), device, {sources}), s);
}

Tensor gather(const Tensor& table, const Tensor& index, DimMask dim, bool wraps) {
  static auto& programs = *new Memo<std::tuple<DType, DType, DimMask, bool>, const Program*>;
  const DType element = dtype_of(table.scalar_type()), position = dtype_of(index.scalar_type());
  const Program* program = programs.get(std::tuple(element, position, dim, wraps), [&] {
    Builder builder;
    const std::array inputs = {builder.input({element, Kind::tensor}),
                               builder.input({position, Kind::tensor})};
    builder.output(builder.apply(wraps ? Op::index : Op::gather, inputs, dim));
    return &builder.finish();
  });
  const IValue operands[] = {table, index};
  return call_program({program, {&operands[0], &operands[1]}})[0];
}

Derivative derive_gather_backward(Arguments arguments, const TensorFlags&) {
  const Scatter s = scatter_of(arguments);
  return {
      {false, true},
      [dim = s.dim, wraps = s.wraps](const Tensors& saved, const Tensors& gradients,
                                     const TensorFlags&) -> Tensors {
        return {gather(gradients[0], saved[1], dim, wraps)};
      },
      [options = arguments.slice(2).vec()](const Tensors& inputs, const Tensors& tangents) {
        torch::jit::Stack stack = options;
        stack.insert(stack.begin(), {tangents[0], inputs[1]});
        return call_op("_gather_backward", std::move(stack));
      },
  };
}

}  // namespace

void define_gather_backward(Registry& registry) {
  registry.define({"_gather_backward", "",
                   "Tensor terms, Tensor index, int dim, SymInt[] sizes, bool wraps", "Tensor",
                   gather_backward, derive_gather_backward});
}

}  // namespace singe
