// The reductions: each applies one row of program/functions.cpp.
#include "apply/application.h"
#include "program/derivative.h"
#include "program/functions.h"
#include "support/memo.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

struct Signature {
  const Reduction* reduction;
  DType input, default_float;
  std::optional<DType> dtype;
  int64_t order_bits;

  auto operator<=>(const Signature&) const = default;
};

const Program& program_for(const Signature& signature) {
  static auto& programs = *new Memo<Signature, const Program*>;
  return *programs.get(signature, [&] {
    Builder builder(signature.default_float);
    Value x = builder.input({signature.input, Kind::tensor});
    if (signature.dtype) x = builder.cast(x, *signature.dtype);
    (*signature.reduction)(x, signature.dtype, std::bit_cast<double>(signature.order_bits));
    return &builder.finish();
  });
}

Reducing reducing_of(const Reduction& reduction, const IValue& dim, const IValue& keepdim) {
  Reducing reducing = {std::nullopt, keepdim.toBool()};
  if (dim.isNone()) return reducing;
  reducing.dims.emplace();
  for (const IValue& one : dim.isInt() ? Arguments(dim) : dim.toListRef())
    reducing.dims->push_back(one.toInt());
  // In torch, an empty list means no dim to `all` and `any`, and every dim to the others.
  if (reducing.dims->empty() && reduction.result != Reduction::kTruth) reducing.dims.reset();
  return reducing;
}

double norm_order(const Tensor& x, const at::Scalar& order, std::optional<ScalarType> dtype,
                  const Reducing& reducing) {
  const ScalarType input = x.scalar_type();
  SINGE_REQUIRE(!order.isComplex(), "expected a real ord, but got ", IValue(order));
  SINGE_REQUIRE_AS(Unsupported, at::isFloatingType(input), "expected a floating-point x, but got ",
                   name_of(input));
  SINGE_REQUIRE(!dtype || c10::promoteTypes(input, *dtype) == *dtype,
                "expected a dtype that holds ", name_of(input), ", but got ", name_of(*dtype));
  const DimSet reduced = reducing.of_rank(x.dim());
  const double value = order.toDouble();
  for (int dim = 0; (value < 0 || std::isinf(value)) && dim < x.dim(); ++dim) {
    SINGE_REQUIRE(!reduced[dim] || !is_zero(x.sym_size(dim)), "expected the reduced dim ", dim,
                  " to have elements, since ord ", value, " has no identity, but got shape ",
                  x.sym_sizes());
  }
  return value;
}

// The arguments are `x, [ord,] dim, keepdim [, dtype]`.
Application prepare(const Reduction& reduction, Arguments arguments, const Tensor* out) {
  const Tensor& x = arguments[0].toTensor();
  const Arguments options = arguments.slice(1 + reduction.takes_order());
  Reducing reducing = reducing_of(reduction, options[0], options[1]);
  std::optional<ScalarType> dtype;
  if (options.size() > 2 && !options[2].isNone()) dtype = dtype_argument(options[2]);
  const double order =
      reduction.takes_order() ? norm_order(x, arguments[1].toScalar(), dtype, reducing) : 0;
  // As in torch, the dtype of `out` stands in for `dtype=`.
  if (out && !dtype && options.size() > 2 && !reduction.takes_order()) dtype = out->scalar_type();

  const Program* program = &program_for({&reduction, dtype_of(x.scalar_type()), default_float(),
                                         dtype ? std::optional(dtype_of(*dtype)) : std::nullopt,
                                         std::bit_cast<int64_t>(order)});
  const int convertible = reduction.result == Reduction::kFloating ? kFloat : 0;
  const DType given = out ? dtype_of(out->scalar_type()) : program->outputs[0].dtype;
  const bool holds_truth =
      reduction.result == Reduction::kTruth && (given == DType::Bool || given == DType::U8);
  if (holds_truth || is_in(given, convertible)) program = &converted(*program, given);
  return {program, {&arguments[0]}, std::move(reducing)};
}

// A backward pass that needs the result in float32 would otherwise have to reduce again.
Tensors widened_then_rounded(const Application& application) {
  const Program& program = *application.program;
  const DType dtype = program.outputs[0].dtype;
  const Program& wide = converted(program, computed(dtype));
  if (result_is_statistic(program) || !result_is_statistic(wide)) return {};
  // What is refused is refused by the op itself, under its own name.
  const Tensor& x = application.operands[0]->toTensor();
  application.reducing.of_rank(x.dim());
  if (is_zero(x.sym_numel())) return {};
  const Tensors result = call_program({&wide, {0}}, *application.operands[0], application.reducing);
  return call_op("cast", {result[0], scalar_type_of(dtype)});
}

void define_reduction(Registry& registry, const char* name, const std::string& parameters) {
  const Reduction& reduction = *reduction_named(name);
  registry.define_with_out({
      name,
      "",
      "Tensor x, " + parameters,
      "Tensor",
      [&](Call& call) { run(call, prepare(reduction, call.arguments, call.destination())); },
      [&](Arguments arguments, const TensorFlags& wanted) {
        return derive(prepare(reduction, arguments, nullptr), wanted);
      },
      nullptr,
      Writes::kNothing,
      [&](Arguments arguments) {
        return widened_then_rounded(prepare(reduction, arguments, nullptr));
      },
  });
}

}  // namespace

void define_reductions(Registry& registry) {
  const std::string dims = "int[1]? dim=None, bool keepdim=False";
  const std::string with_dtype = dims + ", *, ScalarType? dtype=None";
  for (const char* name : {"sum", "mean", "prod", "nansum", "nanprod", "sum_square"}) {
    define_reduction(registry, name, with_dtype);
  }
  for (const char* name : {"amax", "amin", "all", "any", "logsumexp"})
    define_reduction(registry, name, dims);
  for (const char* name : {"argmax", "argmin"})
    define_reduction(registry, name, "int? dim=None, bool keepdim=False");
  define_reduction(registry, "vector_norm", "Scalar ord=2, " + with_dtype);
}

}  // namespace singe
