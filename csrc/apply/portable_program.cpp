#include "apply/portable.h"
#include "apply/shapes.h"
#include "backend/backend.h"
#include "tensor/dtypes.h"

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
  return node.dtype == DType::Bool ? at::Scalar(node.payload != 0)
                                   : at::Scalar(int64_t(node.payload));
}

Tensor portable_gather(const Node& node, const Tensor& table, const Tensor& index) {
  const int from_end = std::bit_width(node.payload);
  const Sizes sizes = gathered_sizes(table.sym_sizes(), index.sym_sizes(), node.payload);
  Sizes picked = sizes;
  broadcast_with(picked, Sizes(from_end, 1));
  Sizes whole = picked;
  const int dim = whole.size() - from_end;
  const SymInt& length = whole[dim] = size_along(table.sym_sizes(), node.payload);
  Tensor positions = index.to(at::kLong);
  // One that is too low stays as it is, for the error to name.
  if (node.op == Op::index)
    positions = at::where(positions.lt(0) & positions.ge(-length), positions + length, positions);
  // Inductor's `gather` would wrap it.
  if (node.op == Op::gather && is_traced())
    positions = positions.masked_fill(positions.lt(0), length);
  const ScalarType type = table.scalar_type();
  const Tensor bits = viewed_as(table, gatherable_as(type)).expand_symint(whole);
  return viewed_as(bits.gather(dim, positions.expand_symint(picked)), type).view_symint(sizes);
}

// Nodes that depend on plain numbers alone are computed at once, on the CPU and out of any tracer's
// sight: not every device has float64, and a compiler should see constants.
class Interpreter {
 public:
  Interpreter(const Application& application, c10::Device device)
      : application_(application), program_(*application.program), device_(device) {
    std::vector<int> uses(program_.nodes.size());
    for (const ProgramOutput& output : program_.outputs) ++uses[output.node];
    for (const Node& node : program_.nodes) {
      for (const NodeId argument : node.arguments()) ++uses[argument];
    }
    for (const Node& node : program_.nodes) {
      is_constant_.push_back(is_constant(node));
      const c10::impl::ExcludeDispatchKeyGuard untraced(
          is_constant_.back() ? c10::python_ks : c10::DispatchKeySet());
      values_.push_back(value_of(node));
      for (const NodeId argument : node.arguments()) {
        if (--uses[argument] == 0) values_[argument].reset();
      }
    }
  }

  Tensor result(const ProgramOutput& output) const {
    const Tensor value = placed(output.node);
    std::vector<int64_t> squeezed;
    for (int dim = 0; output.squeezed && dim < value.dim(); ++dim) {
      if (value.dim() - dim <= 64 && output.squeezed >> (value.dim() - 1 - dim) & 1)
        squeezed.push_back(dim);
    }
    return squeezed.empty() ? value : value.squeeze(squeezed);
  }

 private:
  bool is_constant(const Node& node) const {
    if (node.op != Op::input) {
      return !node.reduces() &&
             std::ranges::all_of(node.arguments(), [&](NodeId id) { return is_constant_[id]; });
    }
    return program_.inputs[node.payload].kind == Kind::number &&
           !application_.operands[node.payload]->toScalar().isSymbolic();
  }

  Tensor number(const at::Scalar& value, DType dtype) const {
    const c10::Device device = value.isSymbolic() ? device_ : at::kCPU;
    return held(at::scalar_tensor(value, at::dtype(scalar_type_of(dtype)).device(device)), dtype);
  }

  at::Scalar scalar_at(NodeId id) const {
    const c10::impl::ExcludeDispatchKeyGuard untraced(c10::python_ks);
    return values_[id].item();
  }

  // A compiler passes a 0-d tensor on the host to its kernel as a parameter.
  Tensor placed(NodeId id) const {
    const Tensor& value = values_[id];
    if (!is_traced()) return value.to(device_);
    return is_constant_[id] ? at::full({}, scalar_at(id), value.options().device(device_)) : value;
  }

  Tensor iota(int input) const {
    const Sizes sizes = input_sizes(application_, input);
    return at::arange(sizes[0], at::dtype(at::kLong).device(device_)).view_symint(sizes);
  }

  Tensor expanded(const Tensor& value, const Tensor& like) const {
    Sizes sizes(value.sym_sizes());
    broadcast_with(sizes, like.sym_sizes());
    return value.expand_symint(sizes);
  }

  Tensor value_of(const Node& node) const {
    if (node.op == Op::constant) return number(constant_of(node), node.dtype);
    if (node.op == Op::input) {
      const IValue& operand = *application_.operands[node.payload];
      if (program_.inputs[node.payload].kind == Kind::iota) return iota(node.payload);
      return operand.isTensor() ? held(operand.toTensor(), node.dtype)
                                : number(operand.toScalar(), node.dtype);
    }
    if (node.reduces()) {
      const double order = node.op == Op::norm ? application_.order_of(node) : 0;
      return portable_reduction(node, program_.nodes[node.args[0]].dtype, placed(node.args[0]),
                                order);
    }
    if (node.gathers()) return portable_gather(node, values_[node.args[0]], values_[node.args[1]]);
    const DType dtype = program_.nodes[node.arguments().back()].dtype;
    const auto argument = [&](NodeId id) { return is_constant_.back() ? values_[id] : placed(id); };
    if (node.op == Op::cast) return convert(values_[node.args[0]], dtype, node.dtype);
    if (node.op == Op::detach) return values_[node.args[0]];
    if (node.op == Op::expand) return expanded(argument(node.args[0]), values_[node.args[1]]);
    if (node.op == Op::pow_number && is_constant_[node.args[1]] && is_in(dtype, kFloat)) {
      const Tensor base = argument(node.args[0]);
      const at::Scalar exponent = scalar_at(node.args[1]);
      // ATen would take this one as 1 / (x * x), where the square can overflow.
      return exponent.equal(-2) ? base.pow(argument(node.args[1])) : base.pow(exponent);
    }
    Tensors arguments;
    for (const NodeId id : node.arguments()) arguments.push_back(argument(id));
    const Tensor value = portable_operation(node.op, dtype, arguments);
    return is_held_in_int64(node.dtype) ? wrapped(value, node.dtype) : value;
  }

  const Application& application_;
  const Program& program_;
  c10::Device device_;
  Tensors values_;
  std::vector<bool> is_constant_;
};

}  // namespace

void evaluate_portably(const Application& application, c10::ArrayRef<Tensor> outputs) {
  const Program& program = *application.program;
  const Interpreter interpreter(application, outputs[0].device());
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
