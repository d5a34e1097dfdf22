// The private ops by which Python reads the table of operations, and the structure of a program.
#include "ops/format_1.h"
#include "program/parser.h"
#include "program/text.h"

namespace singe {
namespace {

using Fields = std::initializer_list<std::pair<const char*, IValue>>;
using Records = c10::impl::GenericList;

IValue record(Fields fields) {
  c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
  for (const auto& [name, value] : fields) dict.insert(name, value);
  return dict;
}

// The indices of the bits of a mask, lowest first.
std::vector<int64_t> indices_of(uint64_t mask) {
  std::vector<int64_t> indices;
  for (; mask; mask &= mask - 1) indices.push_back(std::countr_zero(mask));
  return indices;
}

std::vector<int64_t> negative_dims(DimMask dims) {
  std::vector<int64_t> listed;
  for (const int64_t bit : indices_of(dims)) listed.insert(listed.begin(), -1 - bit);
  return listed;
}

void list_operations(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  Records rows(c10::AnyType::get());
  for (const Operation& row : operations()) {
    std::vector<std::vector<int64_t>> linear;
    for (const uint8_t arguments : row.linear) {
      if (arguments) linear.push_back(indices_of(arguments));
    }
    rows.push_back(record({{"name", std::string(row.name)},
                           {"arity", row.arity},
                           {"reduces", row.reduces()},
                           {"gathers", row.gathers()},
                           {"precise_numbers", row.numbers == Numbers::kPrecise},
                           {"linear", linear},
                           {"autocast", std::string(row.autocast)},
                           {"is_op", row.is_op}}));
  }
  stack->emplace_back(std::move(rows));
}

const Program& pop_program(torch::jit::Stack* stack) {
  const std::string text = torch::jit::pop(*stack).toStringRef();
  const Program* program;
  with_errors_named("fused",
                    [&] { program = &(is_format_1(text) ? parse_format_1 : parse_program)(text); });
  return *program;
}

// Values are numbered as in the program's own text: the inputs, and then the other nodes.
void read_program(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const Program& program = pop_program(stack);
  Records values(c10::AnyType::get()), outputs(c10::AnyType::get());
  const auto add = [&](std::string_view operation, DType dtype, std::vector<int64_t> arguments,
                       DimMask dims, IValue constant) {
    values.push_back(record({{"operation", std::string(operation)},
                             {"dtype", std::string(traits(dtype).name)},
                             {"arguments", std::move(arguments)},
                             {"dims", negative_dims(dims)},
                             {"constant", std::move(constant)}}));
  };
  for (const ProgramInput& input : program.inputs)
    add(kKindNames[static_cast<int>(input.kind)], input.dtype, {}, input.dim, {});
  std::vector<int64_t> numbers;
  for (const Node& node : program.nodes) {
    numbers.push_back(node.op == Op::input ? node.payload : values.size());
    if (node.op == Op::input) continue;
    std::vector<int64_t> arguments;
    for (const NodeId argument : node.arguments()) arguments.push_back(numbers[argument]);
    const IValue constant = node.op != Op::constant    ? IValue()
                            : node.dtype == DType::F64 ? IValue(constant_value(node))
                            : node.dtype == DType::I64 ? IValue(int64_t(node.payload))
                                                       : IValue(node.payload != 0);
    add(traits(node.op).name, node.dtype, arguments, node.dims(), constant);
  }
  for (const ProgramOutput& output : program.outputs)
    outputs.push_back(
        record({{"value", numbers[output.node]}, {"squeezed", negative_dims(output.squeezed)}}));
  torch::jit::push(*stack, std::move(values), std::move(outputs));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_singe, library) {
  library.def("operations() -> Dict(str, Any)[]",
              torch::CppFunction::makeFromBoxedFunction<list_operations>());
  library.def("read_program(str text) -> (Dict(str, Any)[], Dict(str, Any)[])",
              torch::CppFunction::makeFromBoxedFunction<read_program>());
}

}  // namespace singe
