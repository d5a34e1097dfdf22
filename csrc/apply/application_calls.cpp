// Programs that an op or a derivative applies through the dispatcher, as a user's call would go.
#include "apply/application.h"
#include "program/builder.h"
#include "support/memo.h"
#include "tensor/dtypes.h"

namespace singe {

Tensors call_program(const Subprogram& part, c10::ArrayRef<IValue> arguments,
                     const Reducing& reducing) {
  c10::List<Tensor> tensors;
  c10::impl::GenericList numbers(c10::NumberType::get());
  for (const int source : part.sources) {
    const IValue& argument = arguments[source];
    argument.isTensor() ? tensors.push_back(argument.toTensor()) : numbers.push_back(argument);
  }
  const IValue dims = reducing.dims ? IValue(c10::IntArrayRef(*reducing.dims)) : IValue();
  return call_op("fused", {part.program->text, tensors, numbers, dims, reducing.keepdim});
}

Reducing repeated_dims(c10::SymIntArrayRef sizes, c10::SymIntArrayRef full) {
  Reducing reducing = {std::nullopt, true};
  reducing.dims.emplace();
  const int added = full.size() - sizes.size();
  for (int dim = 0; dim < std::ssize(full); ++dim) {
    if (dim < added || is_one(sizes[dim - added])) reducing.dims->push_back(dim);
  }
  return reducing;
}

const Program& summation(ScalarType from, ScalarType to) {
  static auto& sums = *new Memo<std::pair<ScalarType, ScalarType>, const Program*>;
  return *sums.get(std::pair(from, to), [&] {
    Builder builder;
    builder.reduce(Combiner::sum, builder.input({dtype_of(from), Kind::tensor}), dtype_of(to));
    return &builder.finish();
  });
}

Tensor sum_over(const Tensor& tensor, Reducing dims, ScalarType dtype) {
  return call_program({&summation(tensor.scalar_type(), dtype), {0}}, IValue(tensor), dims)[0];
}

}  // namespace singe
