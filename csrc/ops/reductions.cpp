// The reductions: each applies one row of program/operation_table.h.
#include "apply/shapes.h"
#include "program/builder.h"
#include "program/derivative.h"
#include "support/memo.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

// All that the program of a call depends on.
struct Reduction {
  Op op;
  DType input, default_float;
  DimMask dims;
  bool keepdim;
  std::optional<DType> accumulated = {}, result = {};
  std::optional<double> order = {};  // of a norm that has a program of its own

  auto operator<=>(const Reduction&) const = default;
};

const Program& program_for(const Reduction& reduction) {
  static auto& programs = *new Memo<Reduction, const Program*>;
  return *programs.get(reduction, [&] {
    Builder builder(reduction.default_float);
    std::vector<Value> arguments = {builder.input({reduction.input, Kind::tensor})};
    if (reduction.accumulated) arguments[0] = builder.cast(arguments[0], *reduction.accumulated);
    if (reduction.op == Op::vector_norm) {
      arguments.push_back(reduction.order ? builder.real(*reduction.order)
                                          : builder.input({DType::F64, Kind::number}));
    }
    const Value value = builder.apply(reduction.op, arguments, reduction.dims);
    builder.output(builder.cast(value, reduction.result.value_or(value.dtype)),
                   reduction.keepdim ? 0 : reduction.dims);
    return &builder.finish();
  });
}

// None for all dims. In torch, an empty list means no dim to `all` and `any`, and every dim to the
// others.
std::optional<Arguments> named_dims(Op op, const IValue& dim) {
  if (dim.isNone()) return std::nullopt;
  const Arguments dims = dim.isInt() ? Arguments(dim) : dim.toListRef();
  const bool means_all = dims.empty() && traits(op).typing != Typing::kTruthReduction;
  return means_all ? std::nullopt : std::optional(dims);
}

double norm_order(const Tensor& x, const at::Scalar& order, std::optional<ScalarType> dtype,
                  DimMask dims) {
  const ScalarType input = x.scalar_type();
  SINGE_REQUIRE(!order.isComplex(), "expected a real ord, but got ", IValue(order));
  SINGE_REQUIRE_AS(Unsupported, at::isFloatingType(input), "expected a floating-point x, but got ",
                   name_of(input));
  SINGE_REQUIRE(!dtype || c10::promoteTypes(input, *dtype) == *dtype,
                "expected a dtype that holds ", name_of(input), ", but got ", name_of(*dtype));
  const double value = order.toDouble();
  for (int dim = 0; (value < 0 || std::isinf(value)) && dim < x.dim(); ++dim) {
    SINGE_REQUIRE(!(dims >> (x.dim() - 1 - dim) & 1) || !is_zero(x.sym_size(dim)),
                  "expected the reduced dim ", dim, " to have elements, since ord ", value,
                  " has no identity, but got shape ", x.sym_sizes());
  }
  return value;
}

// The arguments are `x, [ord,] dim, keepdim [, dtype]`. `out` is the dtype of a destination.
Application prepare(Op op, Arguments arguments, std::optional<ScalarType> out,
                    bool widened = false) {
  const Tensor& x = arguments[0].toTensor();
  const Arguments options = arguments.slice(traits(op).arity);
  const std::optional<Arguments> named = named_dims(op, options[0]);
  require_rank_within_limit(x.dim());
  const DimMask dims = named ? mask_of(*named, x.dim()) : last_dims(x.dim());
  std::optional<ScalarType> dtype;
  if (options.size() > 2 && !options[2].isNone()) dtype = dtype_argument(options[2]);
  if (named && (op == Op::amax || op == Op::amin)) require_elements(x.sym_sizes(), dims, true);

  Application application = {nullptr, {&arguments[0]}};
  Reduction reduction = {op, dtype_of(x.scalar_type()), default_float(), dims, options[1].toBool()};
  if (op == Op::vector_norm) {
    const double order = norm_order(x, arguments[1].toScalar(), dtype, dims);
    const bool is_special = order == 0 || order == 1 || order == 2 || std::isinf(order);
    is_special ? void(reduction.order = order) : application.add_number(order);
  } else if (options.size() > 2 && !dtype) {
    dtype = out;  // as in torch
  }
  if (dtype) reduction.accumulated = reduction.result = dtype_of(*dtype);
  if (out) {
    const DType given = dtype_of(*out);
    const Typing typing = traits(op).typing;
    if ((typing == Typing::kTruthReduction && (given == DType::Bool || given == DType::U8)) ||
        (typing == Typing::kFloatingReduction && is_in(given, kFloat))) {
      reduction.result = given;
    }
  }
  if (widened) reduction.result = DType::F32;
  application.program = &program_for(reduction);
  return application;
}

// A backward pass that needs the result in float32 would otherwise have to reduce again.
Tensors widened_then_rounded(Op op, Arguments arguments) {
  const Program& program = *prepare(op, arguments, std::nullopt).program;
  const ProgramOutput& output = program.outputs[0];
  if (!reduction_behind(program, output) || holds_reduction(program, output)) return {};
  const Application wide = prepare(op, arguments, std::nullopt, true);
  check_reductions(wide, Shapes(wide));  // here, so that an error names this op
  return call_op("cast", {call_program(wide)[0], scalar_type_of(output.dtype)});
}

void define_reduction(Registry& registry, Op op, const std::string& parameters) {
  Definition definition = program_op(
      std::string(traits(op).name), "", "Tensor x, " + parameters,
      [op](Arguments arguments, const Tensor* out) {
        return prepare(op, arguments, out ? std::optional(out->scalar_type()) : std::nullopt);
      });
  definition.for_training = std::bind_front(widened_then_rounded, op);
  registry.define_with_out(std::move(definition));
}

}  // namespace

void define_reductions(Registry& registry) {
  const std::string dims = "int[1]? dim=None, bool keepdim=False";
  const std::string with_dtype = dims + ", *, ScalarType? dtype=None";
  for (const Op op : {Op::sum, Op::mean, Op::prod, Op::nansum, Op::nanprod, Op::sum_square})
    define_reduction(registry, op, with_dtype);
  for (const Op op : {Op::amax, Op::amin, Op::all, Op::any, Op::logsumexp})
    define_reduction(registry, op, dims);
  for (const Op op : {Op::argmax, Op::argmin})
    define_reduction(registry, op, "int? dim=None, bool keepdim=False");
  define_reduction(registry, Op::vector_norm, "Scalar ord=2, " + with_dtype);
}

}  // namespace singe
