// The ops that run a program given as text: under `singe_ops.fuse`, and under every derivative.
#include "apply/application.h"
#include "program/parser.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

// `rest` is `tensors, numbers, dim, keepdim`.
Application prepare(const IValue& text, Arguments rest) {
  const Program& program = parse_program(text.toStringRef());
  const Arguments tensors = rest[0].toListRef(), numbers = rest[1].toListRef();
  const size_t number_count =
      std::ranges::count_if(program.inputs, is_given_a_number, &ProgramInput::kind);
  const size_t tensor_count = program.inputs.size() - number_count;
  SINGE_REQUIRE(tensors.size() == tensor_count && numbers.size() == number_count, "expected ",
                tensor_count, " tensors and ", number_count, " numbers for this program, but got ",
                tensors.size(), " and ", numbers.size());

  Application application = {&program, {}, {std::nullopt, rest[3].toBool()}};
  if (!rest[2].isNone()) application.reducing.dims.emplace(rest[2].toDimVector());
  const IValue *tensor = tensors.begin(), *number = numbers.begin();
  for (const ProgramInput& input : program.inputs) {
    const IValue* operand = is_given_a_number(input.kind) ? number++ : tensor++;
    const ScalarType expected = scalar_type_of(input.dtype);
    const ScalarType given = scalar_type_of(input_of(*operand).dtype);
    SINGE_REQUIRE(input.kind == Kind::number ? c10::canCast(given, expected) : given == expected,
                  "expected ", name_of(expected), " for input ", application.operands.size(),
                  " of the program, but got ", name_of(given));
    application.operands.push_back(operand);
  }
  SINGE_REQUIRE(!tensors.empty(), "expected at least one tensor, to tell the device");
  return application;
}

Application prepare_updating(Arguments arguments) {
  const Application application = prepare(arguments[0], arguments.slice(2));
  const size_t outputs = application.program->outputs.size(),
               updated = arguments[1].toListRef().size();
  SINGE_REQUIRE(updated <= outputs, "expected at most ", outputs, " tensors to update, but got ",
                updated);
  return application;
}

// For the stages before `run`, which leave it to the op to name itself in an error.
const Program& checked_program(Arguments arguments) {
  const Program* program;
  with_errors_named("fused_", [&] { program = prepare_updating(arguments).program; });
  return *program;
}

}  // namespace

void define_fused(Registry& registry) {
  const std::string operands =
      "Tensor[] tensors, Scalar[] numbers, int[]? dim=None, bool keepdim=False";
  registry.define({
      "fused",
      "",
      "str program, " + operands,
      "Tensor[]",
      [](Call& call) { run(call, prepare(call.arguments[0], call.arguments.slice(1))); },
      [](Arguments arguments, const TensorFlags& wanted) {
        return derive(prepare(arguments[0], arguments.slice(1)), wanted);
      },
  });
  registry.define({
      "fused_",
      "",
      "str program, Tensor(a!)[] updated, " + operands,
      "Tensor[]",
      [](Call& call) { run(call, prepare_updating(call.arguments)); },
      nullptr,
      [](Arguments arguments) {
        checked_program(arguments);
        torch::jit::Stack functional = arguments.vec();
        functional.erase(functional.begin() + 1);
        return call_op("fused", std::move(functional));
      },
      Writes::kGiven,
      nullptr,
      [](Arguments arguments) {
        return std::ranges::any_of(
            checked_program(arguments).outputs,
            [](const ProgramOutput& output) { return is_in(output.dtype, kDifferentiable); });
      },
  });
}

}  // namespace singe
