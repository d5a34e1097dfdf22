#include "ops/dtypes.h"
#include "ops/portable.h"

namespace singe {
namespace {

Tensor wrapped(const Tensor& wide, DType dtype) {
  return size_of(dtype) == 8 ? wide : wide.bitwise_and((int64_t(1) << 8 * size_of(dtype)) - 1);
}

Tensor held(const Tensor& stored, DType dtype) {
  return is_held_in_int64(dtype) ? stored.to(at::kLong) : stored;
}

Tensor convert(const Tensor& value, DType from, DType to) {
  if (from == to) return value;
  const Tensor stored = is_held_in_int64(from) ? value.to(scalar_type_of(from)) : value;
  if (is_in(from, kComplex) && !is_in(to, kComplex | kBool)) {
    return held(at::real(stored).to(scalar_type_of(to)), to);  // without ATen's warning
  }
  return held(stored.to(scalar_type_of(to)), to);
}

at::Scalar constant_of(const Node& node) {
  if (node.dtype == DType::F64) return std::bit_cast<double>(node.payload);
  return node.dtype == DType::Bool ? at::Scalar(node.payload != 0) : at::Scalar(node.payload);
}

class Interpreter {
 public:
  Interpreter(const Application& application, c10::SymIntArrayRef sizes, c10::Device device)
      : application_(application), program_(*application.program), sizes_(sizes), device_(device) {
    for (const Node& node : program_.nodes) values_.push_back(value_of(node));
  }

  Tensor result(const ProgramOutput& output) const {
    const DType dtype = program_.nodes[output.node].dtype;
    const Tensor& value = values_[output.node];
    if (output.combiner == Combiner::none) return value;
    const Tensor reduced =
        portable_reduction(output, dtype, value.expand_symint(sizes_), application_.reducing);
    return convert(reduced,
                   is_held_in_int64(dtype) && !finds_position(output.combiner)
                       ? dtype
                       : dtype_of(reduced.scalar_type()),
                   output.dtype);
  }

 private:
  // Numbers stay on the CPU, since not every device has float64.
  static Tensor number(const at::Scalar& value, DType dtype) {
    return held(at::scalar_tensor(value, at::dtype(scalar_type_of(dtype)).device(at::kCPU)), dtype);
  }

  Tensor positions_along(int64_t dim) const {
    const int rank = sizes_.size(), wrapped = wrap_dim(dim, rank, "a position's dim");
    Sizes shape(rank, 1);
    const SymInt count = rank > 0 ? shape[wrapped] = sizes_[wrapped] : 1;
    return at::arange(count, at::dtype(at::kLong).device(device_)).view_symint(shape);
  }

  Tensor value_of(const Node& node) const {
    if (node.op == Op::constant) return number(constant_of(node), node.dtype);
    if (node.op == Op::input) {
      const IValue& operand = *application_.operands[node.payload];
      if (program_.inputs[node.payload].kind == Kind::position)
        return positions_along(operand.toInt());
      return operand.isTensor() ? held(operand.toTensor(), node.dtype)
                                : number(operand.toScalar(), node.dtype);
    }
    const DType dtype = program_.nodes[node.arguments().back()].dtype;
    if (node.op == Op::cast) return convert(values_[node.args[0]], dtype, node.dtype);

    if (is_row_step(node.op)) {
      const Tensor rows = values_[node.args[0]].expand_symint(sizes_);
      const bool sums = node.op == Op::row_sum || is_zero(rows.sym_numel());
      return sums ? rows.sum(-1, true) : rows.amax(-1, true);
    }

    const auto is_on_device = [&](NodeId id) { return !values_[id].is_cpu(); };
    const bool on_device = std::ranges::any_of(node.arguments(), is_on_device);
    Tensors arguments;
    for (const NodeId id : node.arguments())
      arguments.push_back(on_device ? values_[id].to(device_) : values_[id]);
    const Tensor value = portable_operation(node.op, dtype, arguments);
    return is_held_in_int64(node.dtype) ? wrapped(value, node.dtype) : value;
  }

  const Application& application_;
  const Program& program_;
  c10::SymIntArrayRef sizes_;
  c10::Device device_;
  Tensors values_;
};

}  // namespace

void evaluate_portably(const Application& application, c10::SymIntArrayRef sizes,
                       c10::ArrayRef<Tensor> outputs) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Program& program = *application.program;
  const Interpreter interpreter(application, sizes, outputs[0].device());
  Tensors results;
  for (const ProgramOutput& output : program.outputs) {
    results.push_back(interpreter.result(output));
    // A view of an input would change when that input is written as another output.
    const auto is_written = [&](const Tensor& out) {
      return may_share_memory(results.back(), out);
    };
    if (std::ranges::any_of(outputs, is_written)) results.back() = results.back().clone();
  }
  for (size_t index = 0; index < outputs.size(); ++index) outputs[index].copy_(results[index]);
}

}  // namespace singe
