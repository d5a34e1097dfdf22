// The elementwise ops: each applies one row of program/operation_table.h.
#include "apply/operand_list.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

using Operands = decltype(Application::operands);
// Checks an op's own rules, and says what to apply.
using Prepare = std::function<Application(Arguments)>;

Application applying(Op op, Operands operands) {
  c10::SmallVector<ProgramInput, 3> inputs;
  for (const IValue* operand : operands) inputs.push_back(input_of(*operand));
  const auto build = [&](Builder& builder, std::span<const Value> values) {
    builder.output(builder.apply(op, values));
  };
  return {&built_once(op, inputs, build), std::move(operands)};
}

ScalarType result_type(const Application& application) {
  return scalar_type_of(application.program->outputs[0].dtype);
}

// Where a number becomes an integer, it must not wrap around.
void require_integer_fits(const IValue& operand, const Application& application,
                          const char* argument) {
  const ScalarType type = result_type(application);
  if (operand.isScalar() && at::isIntegralType(type, false))
    require_fits(operand.toScalar(), type, argument);
}

Prepare plainly(Op op) {
  return [op](Arguments arguments) {
    Operands operands;
    for (int index = 0; index < traits(op).arity; ++index) operands.push_back(&arguments[index]);
    return applying(op, std::move(operands));
  };
}

Prepare with_alpha(Op plain_op, Op scaled_op) {
  return [unscaled = plainly(plain_op), scaled = plainly(scaled_op)](Arguments arguments) {
    const IValue& alpha = arguments[2];
    Application plain = unscaled(arguments);
    if (alpha.isInt() && alpha.toInt() == 1) return plain;
    const ScalarType type = result_type(plain);
    SINGE_REQUIRE_AS(Unsupported, !at::isComplexType(type),
                     "expected alpha 1 for complex operands, but got ", alpha);
    const ScalarType given = alpha.toScalar().type();
    const bool fits = type == at::kBool ? at::isIntegralType(given, true)
                                        : given != at::kBool && c10::canCast(given, type);
    SINGE_REQUIRE(fits, "expected an alpha of the operands' kind for ", name_of(type), ", but got ",
                  alpha);
    require_integer_fits(alpha, plain, "alpha");
    return scaled(arguments);
  };
}

Application divide(Arguments arguments) {
  static const Prepare exact = plainly(Op::div), trunc = plainly(Op::div_trunc),
                       floor = plainly(Op::div_floor);
  if (arguments[2].isNone()) return exact(arguments);
  const std::string& mode = arguments[2].toStringRef();
  SINGE_REQUIRE(mode == "trunc" || mode == "floor",
                "expected rounding_mode None, 'trunc' or 'floor', but got '", mode, "'");
  return mode == "trunc" ? trunc(arguments) : floor(arguments);
}

Application power(Arguments arguments) {
  static const Prepare prepare = plainly(Op::pow);
  Application application = prepare(arguments);
  const IValue& exponent = arguments[1];
  SINGE_REQUIRE(
      !exponent.isInt() || exponent.toInt() >= 0 || at::isFloatingType(result_type(application)),
      "expected an exponent of at least 0 for integers, but got ", exponent);
  require_integer_fits(exponent, application, "the exponent");
  return application;
}

Application clamp(Arguments arguments) {
  const IValue &x = arguments[0], &min = arguments[1], &max = arguments[2];
  SINGE_REQUIRE(!min.isNone() || !max.isNone(), "expected min or max, but both are None");
  Application application = max.isNone()   ? applying(Op::clamp_min, {&x, &min})
                            : min.isNone() ? applying(Op::clamp_max, {&x, &max})
                                           : applying(Op::clamp, {&x, &min, &max});
  for (const IValue* bound : {&min, &max}) require_integer_fits(*bound, application, "a bound");
  return application;
}

Application where(Arguments arguments) {
  static const Prepare prepare = plainly(Op::where);
  Application application = prepare(arguments);
  for (const IValue& value : arguments.slice(1))
    require_integer_fits(value, application, "a value");
  return application;
}

// A number, or a 0-d tensor that can be read without a sync.
std::optional<at::Scalar> known_on_host(const IValue& operand) {
  if (operand.isScalar()) return operand.toScalar();
  const Tensor& tensor = operand.toTensor();
  if (!tensor.is_cpu() || !is_concrete(tensor)) return std::nullopt;
  return at::native::_local_scalar_dense_cpu(tensor);
}

Application masked_fill(Arguments arguments) {
  static const Prepare prepare = plainly(Op::masked_fill);
  const ScalarType mask = arguments[1].toTensor().scalar_type();
  SINGE_REQUIRE(mask == at::kBool || mask == at::kByte,
                "expected a mask of bool or uint8, but got ", name_of(mask));
  if (arguments[2].isTensor()) {
    const Tensor& value = arguments[2].toTensor();
    SINGE_REQUIRE(value.dim() == 0, "expected a 0-d tensor for value, but got shape ",
                  value.sym_sizes());
  }
  Application application = prepare(arguments);
  if (const std::optional<at::Scalar> value = known_on_host(arguments[2]))
    require_fits(*value, result_type(application), "value");
  application.strides = Strides::kContiguous;
  return application;
}

Application cast(Arguments arguments) {
  const DType from = dtype_of(arguments[0].toTensor().scalar_type());
  return {&conversion(from, dtype_of(dtype_argument(arguments[1]))),
          {&arguments[0]},
          Strides::kLikeInput};
}

// Ops that torch lacks give contiguous results.
Prepare contiguously(Op op) {
  return [prepare = plainly(op)](Arguments arguments) {
    Application application = prepare(arguments);
    application.strides = Strides::kContiguous;
    return application;
  };
}

Application geglu(Arguments arguments) {
  static const Prepare exact = contiguously(Op::geglu), tanh = contiguously(Op::geglu_tanh);
  const std::string& approximate = arguments[2].toStringRef();
  SINGE_REQUIRE(approximate == "none" || approximate == "tanh",
                "expected approximate 'none' or 'tanh', but got '", approximate, "'");
  return approximate == "tanh" ? tanh(arguments) : exact(arguments);
}

Definition definition_of(std::string name, std::string overload, std::string parameters,
                         Prepare prepare) {
  const auto converting = [prepare](Arguments arguments, const Tensor* out) {
    Application application = prepare(arguments);
    if (!out) return application;
    SINGE_REQUIRE(c10::canCast(result_type(application), out->scalar_type()), "the result is ",
                  name_of(result_type(application)), ", which can't be cast to the dtype of out, ",
                  name_of(out->scalar_type()));
    application.program = &converted(*application.program, dtype_of(out->scalar_type()));
    return application;
  };
  return program_op(std::move(name), std::move(overload), std::move(parameters), converting);
}

// An overload for each way that `operands` can be tensors and numbers, named after their kinds.
// Python tries them in this order, so the one of all tensors comes first.
void define_overloads(Registry& registry, const std::string& name, const Prepare& prepare,
                      const std::vector<std::string>& operands = {"a", "b"},
                      const std::string& before = "", const std::string& after = "") {
  const int all_numbers = (1 << operands.size()) - 1;
  for (int numbers = 0; numbers < all_numbers + !before.empty(); ++numbers) {
    std::vector<std::string> kinds, parameters;
    for (const std::string& operand : operands) {
      kinds.push_back(numbers >> (operands.size() - 1 - kinds.size()) & 1 ? "Scalar" : "Tensor");
      parameters.push_back(kinds.back() + " " + operand);
    }
    registry.define_with_out(definition_of(name, numbers ? c10::Join("_", kinds) : "",
                                           before + c10::Join(", ", parameters) + after, prepare));
  }
}

void define_masked_fill(Registry& registry, const std::string& overload, const std::string& kind) {
  const std::string rest = "x, Tensor mask, " + kind + " value";
  registry.define_with_out(definition_of("masked_fill", overload, "Tensor " + rest, masked_fill));
  Definition in_place = definition_of("masked_fill_", overload, "Tensor(a!) " + rest, masked_fill);
  in_place.returns = "Tensor(a!)";
  in_place.writes = Writes::kGiven;
  in_place.functional = [name = "masked_fill." + overload](Arguments arguments) {
    return call_op(name, arguments.vec());
  };
  registry.define(std::move(in_place));
}

}  // namespace

void define_elementwise(Registry& registry) {
  for (const Operation& row : operations()) {
    if (!row.is_op) continue;
    const std::string names[] = {"a", "b", "c"};
    define_overloads(registry, std::string(row.name), plainly(*operation_named(row.name)),
                     {names, names + row.arity});
  }
  const std::string alpha = ", *, Scalar alpha=1";
  define_overloads(registry, "add", with_alpha(Op::add, Op::add_scaled), {"a", "b"}, "", alpha);
  define_overloads(registry, "sub", with_alpha(Op::sub, Op::sub_scaled), {"a", "b"}, "", alpha);
  define_overloads(registry, "div", divide, {"a", "b"}, "", ", *, str? rounding_mode=None");
  define_overloads(registry, "pow", power);
  define_overloads(registry, "modulo", plainly(Op::remainder));
  define_overloads(registry, "squared_difference", contiguously(Op::squared_difference));
  define_overloads(registry, "fma", contiguously(Op::fma), {"a", "b", "c"});
  define_overloads(registry, "where", where, {"a", "b"}, "Tensor cond, ");

  const auto define = [&](const char* name, const char* overload, const char* parameters,
                          Prepare prepare) {
    registry.define_with_out(definition_of(name, overload, parameters, std::move(prepare)));
  };
  define("lerp", "", "Tensor a, Tensor b, Tensor weight", plainly(Op::lerp));
  define("lerp", "Tensor_Tensor_Scalar", "Tensor a, Tensor b, Scalar weight", plainly(Op::lerp));
  define("clamp", "", "Tensor x, Scalar? min=None, Scalar? max=None", clamp);
  define("clamp", "Tensor", "Tensor x, Tensor? min=None, Tensor? max=None", clamp);
  define("clamp", "Tensor_Scalar", "Tensor x, Tensor min, Scalar max", clamp);
  define("clamp", "Scalar_Tensor", "Tensor x, Scalar min, Tensor max", clamp);
  define("cast", "", "Tensor x, ScalarType dtype", cast);
  define("swiglu", "", "Tensor gate, Tensor up", contiguously(Op::swiglu));
  define("geglu", "", "Tensor gate, Tensor up, str approximate=\"tanh\"", geglu);
  define_masked_fill(registry, "", "Scalar");
  define_masked_fill(registry, "Tensor", "Tensor");
}

}  // namespace singe
