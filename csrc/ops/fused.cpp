// The ops that run a program given as text: under `singe_ops.fuse`, and under every derivative.
#include "ops/format_1.h"
#include "program/parser.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

// `rest` is `tensors, numbers, dim, keepdim`.
Application prepare(const IValue& text, Arguments rest) {
  const bool is_old = is_format_1(text.toStringRef());
  const Program& program = (is_old ? parse_format_1 : parse_program)(text.toStringRef());
  Application application = with_operands(program, rest[0].toListRef(), rest[1].toListRef());
  SINGE_REQUIRE(is_old || (rest[2].isNone() && !rest[3].toBool()),
                "expected no dim or keepdim, since a program of format 2 names its own dims");
  if (is_old) upgrade(application, rest[2], rest[3].toBool());
  return application;
}

Application computing(Arguments arguments, const Tensor*) {
  return prepare(arguments[0], arguments.slice(1));
}

Application updating(Arguments arguments, const Tensor*) {
  Application application = prepare(arguments[0], arguments.slice(2));
  const size_t outputs = application.program->outputs.size(),
               updated = arguments[1].toListRef().size();
  SINGE_REQUIRE(updated <= outputs, "expected at most ", outputs, " tensors to update, but got ",
                updated);
  return application;
}

// For the dispatch keys before `run`, which leave it to the op to name itself in an error.
const Program& checked_program(Arguments arguments) {
  const Program* program;
  with_errors_named("fused_", [&] { program = updating(arguments, nullptr).program; });
  return *program;
}

}  // namespace

void define_fused(Registry& registry) {
  const std::string operands =
      "Tensor[] tensors, Scalar[] numbers, int[]? dim=None, bool keepdim=False";
  registry.define(program_op("fused", "", "str program, " + operands, computing, "Tensor[]"));

  Definition in_place = program_op("fused_", "", "str program, Tensor(a!)[] updated, " + operands,
                                   updating, "Tensor[]");
  in_place.derive = nullptr;
  in_place.writes = Writes::kGiven;
  in_place.functional = [](Arguments arguments) {
    checked_program(arguments);
    torch::jit::Stack functional = arguments.vec();
    functional.erase(functional.begin() + 1);
    return call_op("fused", std::move(functional));
  };
  in_place.returns_differentiable = [](Arguments arguments) {
    return std::ranges::any_of(checked_program(arguments).outputs, [](const ProgramOutput& output) {
      return is_in(output.dtype, kDifferentiable);
    });
  };
  registry.define(std::move(in_place));
}

}  // namespace singe
