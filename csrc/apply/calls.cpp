// Programs that an op or a derivative applies through the dispatcher, as a user's call would go.
#include "apply/shapes.h"
#include "program/builder.h"
#include "support/memo.h"
#include "tensor/dtypes.h"

namespace singe {

torch::jit::Stack fused_arguments(const Application& application) {
  c10::List<Tensor> tensors;
  c10::impl::GenericList numbers(c10::NumberType::get());
  for (const IValue* operand : application.operands)
    operand->isTensor() ? tensors.push_back(operand->toTensor()) : numbers.push_back(*operand);
  return {application.program->text, tensors, numbers};
}

Tensors call_program(const Application& application) {
  torch::jit::Stack arguments = fused_arguments(application);
  arguments.insert(arguments.end(), {IValue(), false});
  return call_op("fused", std::move(arguments));
}

DimMask repeated_dims(c10::SymIntArrayRef sizes, c10::SymIntArrayRef full) {
  return last_dims(full.size()) & ~varying_dims(sizes);
}

const Program& summation(ScalarType from, ScalarType to, DimMask dims, bool keepdim) {
  static auto& sums = *new Memo<std::tuple<ScalarType, ScalarType, DimMask, bool>, const Program*>;
  return *sums.get(std::tuple(from, to, dims, keepdim), [&] {
    Builder builder;
    const Value x = builder.input({dtype_of(from), Kind::tensor});
    const Value sum = reduce(Op::sum, builder.cast(x, computed(x.dtype)), dims);
    builder.output(builder.cast(sum, dtype_of(to)), keepdim ? 0 : dims);
    return &builder.finish();
  });
}

Tensor sum_over(const Tensor& tensor, DimMask dims, bool keepdim, ScalarType dtype) {
  const IValue operand = tensor;
  return call_program({&summation(tensor.scalar_type(), dtype, dims, keepdim), {&operand}})[0];
}

}  // namespace singe
