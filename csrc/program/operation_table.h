// The operations of programs, one row each:
//
//   OPERATION(name, arity, typing, the dtypes that it accepts, any other fields of `Operation`)
//
// operation.h describes the fields. It includes this file for the names, and operation.cpp does for
// the rest. Exported programs hold these names, so a row may be added but never removed.

// clang-format off

// What programs are built from.
OPERATION(input, 0, kLeaf, kAny)
OPERATION(constant, 0, kLeaf, kAny)
OPERATION(cast, 1, kLeaf, kAny, .linear = {kA}, .derivative = PARTIAL(g))
OPERATION(detach, 1, kIdentity, kAny, .linear = {kA}, .device = "a")
OPERATION(expand, 2, kIdentity, kAny, .linear = {kA}, .derivative = PARTIAL(g))
OPERATION(where, 3, kSelection, kAny, .linear = {kB | kC},
          .derivative = PARTIAL(which == 1 ? where(a, g, 0.0) : where(a, 0.0, g)))

// A table and an index, which a kernel reads as one input. Only `index` wraps negative indices.
OPERATION(gather, 2, kGather, kAny, .linear = {kA}, .derivative = PARTIAL(g))
OPERATION(index, 2, kGather, kAny, .linear = {kA}, .derivative = PARTIAL(g))

// Arithmetic.
OPERATION(add, 2, kPromoted, kReal | kComplex, .numbers = kPrecise, .linear = {kA | kB},
          .aten = "add.Tensor", .derivative = PARTIAL(g))
OPERATION(sub, 2, kPromoted, kNumeric, .numbers = kPrecise, .linear = {kA | kB},
          .aten = "sub.Tensor", .derivative = PARTIAL(first ? g : -g))
OPERATION(mul, 2, kPromoted, kReal, .numbers = kPrecise, .linear = {kA, kB},
          .aten = "mul.Tensor", .derivative = PARTIAL(g * other), .is_op = true)
OPERATION(div, 2, kFloating, kReal, .numbers = kPrecise, .linear = {kA}, .device = "a / b",
          .aten = "div.Tensor", .derivative = PARTIAL(first ? g / b : -g * (y / b)))
OPERATION(div_trunc, 2, kPromoted, kNumeric, .numbers = kPrecise, .derivative = PARTIAL(zero_like(g)))
OPERATION(div_floor, 2, kPromoted, kNumeric, .numbers = kPrecise, .derivative = PARTIAL(zero_like(g)))
OPERATION(fmod, 2, kPromoted, kNumeric,
          .derivative = PARTIAL(first ? g : -g * apply(Op::div_trunc, a, b)), .is_op = true)
OPERATION(remainder, 2, kPromoted, kNumeric,
          .derivative = PARTIAL(first ? g : -g * apply(Op::div_floor, a, b)), .is_op = true)
OPERATION(pow, 2, kPromoted, kNumeric, .autocast = "pow.Tensor_Scalar", .aten = "pow.Tensor_Tensor",
          .derivative = power_partial<Op::pow>)
OPERATION(pow_number, 2, kPromoted, kReal, .derivative = power_partial<Op::pow_number>)
OPERATION(hypot, 2, kPromoted, kFloat, .aten = "hypot", .derivative = PARTIAL(g * (own / y)),
          .is_op = true)
OPERATION(atan2, 2, kFloating, kReal, .autocast = "atan2", .aten = "atan2",
          .derivative = atan2_partial, .is_op = true)
OPERATION(logaddexp, 2, kPromoted, kFloat, .aten = "logaddexp",
          .derivative = PARTIAL(g * apply(Op::sigmoid, own - other)), .is_op = true)
OPERATION(xlogy, 2, kFloating, kReal, .device = "a == 0 && !op::isnan(b) ? T(0) : a * ::log(b)",
          .aten = "xlogy.Tensor",
          .derivative = PARTIAL(first ? where(equal(a, 0) & (b <= 0), 0.0, apply(Op::xlogy, g, b))
                                      : g * a / b),
          .is_op = true)
OPERATION(copysign, 2, kFloating, kReal, .device = "::copysign(a, b)", .aten = "copysign.Tensor",
          .derivative = PARTIAL(first ? g * (y / where(equal(a, 0), 1.0, a)) : zero_like(g)),
          .is_op = true)
OPERATION(zeta, 2, kFloating, kReal, .aten = "special_zeta",
          .derivative = PARTIAL(first ? throw Unsupported("zeta has no derivative by its exponent")
                                      : -g * a * apply(Op::zeta, a + 1, b)))
OPERATION(fma, 3, kPromoted, kReal, .numbers = kPrecise, .linear = {kA | kC, kB | kC},
          .derivative = PARTIAL(which == 2 ? g : g * other))
OPERATION(lerp, 3, kPromoted, kFloat, .numbers = kPrecise, .linear = {kA | kB}, .aten = "lerp.Tensor",
          .derivative = PARTIAL(g * (first ? 1 - c : which == 1 ? c : b - a)))

// Extremes. Equal arguments of the first two share the gradient, as in torch.
OPERATION(maximum, 2, kPromoted, kReal, .aten = "maximum",
          .derivative = PARTIAL(where(own < other, 0.0, where(equal(a, b), g * 0.5, g))), .is_op = true)
OPERATION(minimum, 2, kPromoted, kReal, .aten = "minimum",
          .derivative = PARTIAL(where(own > other, 0.0, where(equal(a, b), g * 0.5, g))), .is_op = true)
OPERATION(clamp_min, 2, kPromoted, kReal, .device = "op::maximum(a, b)", .aten = "maximum",
          .derivative = PARTIAL(where(first ? a >= b : a < b, g, 0.0)))
OPERATION(clamp_max, 2, kPromoted, kReal, .device = "op::minimum(a, b)", .aten = "minimum",
          .derivative = PARTIAL(where(first ? a <= b : a > b, g, 0.0)))

// Tests and bits.
OPERATION(eq, 2, kPredicate, kReal, .device = "a == b", .aten = "eq.Tensor", .is_op = true)
OPERATION(ne, 2, kPredicate, kReal, .device = "a != b", .aten = "ne.Tensor", .is_op = true)
OPERATION(lt, 2, kPredicate, kReal, .device = "a < b", .aten = "lt.Tensor", .is_op = true)
OPERATION(le, 2, kPredicate, kReal, .device = "a <= b", .aten = "le.Tensor", .is_op = true)
OPERATION(gt, 2, kPredicate, kReal, .device = "a > b", .aten = "gt.Tensor", .is_op = true)
OPERATION(ge, 2, kPredicate, kReal, .device = "a >= b", .aten = "ge.Tensor", .is_op = true)
OPERATION(isnan, 1, kPredicate, kReal, .aten = "isnan")
OPERATION(isinf, 1, kPredicate, kReal, .aten = "isinf")
OPERATION(isfinite, 1, kPredicate, kReal, .aten = "isfinite")
OPERATION(bitwise_and, 2, kPromoted, kIntegral, .device = "a & b", .aten = "bitwise_and.Tensor",
          .is_op = true)
OPERATION(bitwise_or, 2, kPromoted, kIntegral, .device = "a | b", .aten = "bitwise_or.Tensor",
          .is_op = true)
OPERATION(bitwise_xor, 2, kPromoted, kIntegral, .device = "a ^ b", .aten = "bitwise_xor.Tensor",
          .is_op = true)
OPERATION(bitwise_left_shift, 2, kPromoted, kInteger,
          .device = "u64(b) < 8 * sizeof(T) ? T(op::Wrapping<T>(a) << b) : T(0)", .is_op = true)
OPERATION(bitwise_right_shift, 2, kPromoted, kInteger,
          .device = "u64(b) < 8 * sizeof(T) ? a >> b : a < T(0) ? T(-1) : T(0)", .is_op = true)
OPERATION(bitwise_not, 1, kPromoted, kIntegral,
          .device = "kSame<T, bool> ? T(!a) : T(~op::Wrapping<T>(a))", .aten = "bitwise_not")

// Functions of one argument.
OPERATION(neg, 1, kPromoted, kNumeric, .linear = {kA}, .aten = "neg", .derivative = PARTIAL(-g))
OPERATION(abs, 1, kPromoted, kNumeric, .aten = "abs", .derivative = PARTIAL(g * apply(Op::sign, a)))
OPERATION(sign, 1, kPromoted, kReal, .device = "T(int(T(0) < a) - int(a < T(0)))", .aten = "sign",
          .derivative = PARTIAL(zero_like(g)))
OPERATION(floor, 1, kPromoted, kNumeric, .aten = "floor", .derivative = PARTIAL(zero_like(g)))
OPERATION(ceil, 1, kPromoted, kNumeric, .aten = "ceil", .derivative = PARTIAL(zero_like(g)))
OPERATION(trunc, 1, kPromoted, kNumeric, .aten = "trunc", .derivative = PARTIAL(zero_like(g)))
OPERATION(round, 1, kPromoted, kNumeric, .aten = "round", .derivative = PARTIAL(zero_like(g)))
OPERATION(relu, 1, kPromoted, kNumeric, .device = "op::maximum(a, T(0))", .aten = "relu",
          .derivative = PARTIAL(where(y <= 0, 0.0, g)))
OPERATION(reciprocal, 1, kFloating, kReal, .autocast = "reciprocal", .device = "1 / a",
          .aten = "reciprocal", .derivative = PARTIAL(-g * (y * y)))
OPERATION(sqrt, 1, kFloating, kReal, .device = "::sqrt(a)", .aten = "sqrt",
          .derivative = PARTIAL(g / (2 * y)))
OPERATION(rsqrt, 1, kFloating, kReal, .autocast = "rsqrt", .device = "::rsqrt(a)", .aten = "rsqrt",
          .derivative = PARTIAL(-0.5 * g * (y * y * y)))
OPERATION(exp, 1, kFloating, kReal, .autocast = "exp", .device = "::exp(a)", .aten = "exp",
          .derivative = PARTIAL(g * y))
OPERATION(expm1, 1, kFloating, kReal, .autocast = "expm1", .device = "::expm1(a)", .aten = "expm1",
          .derivative = PARTIAL(g * (y + 1)))
OPERATION(log, 1, kFloating, kReal, .autocast = "log", .device = "::log(a)", .aten = "log",
          .derivative = PARTIAL(g / a))
OPERATION(log1p, 1, kFloating, kReal, .autocast = "log1p", .device = "::log1p(a)", .aten = "log1p",
          .derivative = PARTIAL(g / (a + 1)))
OPERATION(sin, 1, kFloating, kReal, .aten = "sin", .derivative = PARTIAL(g * apply(Op::cos, a)))
OPERATION(cos, 1, kFloating, kReal, .aten = "cos", .derivative = PARTIAL(-g * apply(Op::sin, a)))
OPERATION(tanh, 1, kFloating, kReal, .device = "::tanh(a)", .aten = "tanh",
          .derivative = PARTIAL(g * (1 - y * y)))
OPERATION(erf, 1, kFloating, kReal, .device = "::erf(a)", .aten = "erf",
          .derivative = PARTIAL(g * (2 * std::numbers::inv_sqrtpi) * apply(Op::exp, -(a * a))))
OPERATION(erfc, 1, kFloating, kReal, .device = "::erfc(a)", .aten = "erfc",
          .derivative = PARTIAL(g * (-2 * std::numbers::inv_sqrtpi) * apply(Op::exp, -(a * a))))
OPERATION(erfinv, 1, kFloating, kReal, .autocast = "erfinv", .aten = "erfinv",
          .derivative = PARTIAL(g * (0.5 / std::numbers::inv_sqrtpi) * apply(Op::exp, y * y)))
OPERATION(lgamma, 1, kFloating, kReal, .aten = "lgamma", .derivative = PARTIAL(g * apply(Op::digamma, a)))
OPERATION(digamma, 1, kFloating, kReal, .aten = "digamma",
          .derivative = PARTIAL(g * apply(Op::zeta, beside(a, 2), a)))
OPERATION(sigmoid, 1, kFloating, kReal, .device = "1 / (1 + ::exp(-a))", .aten = "sigmoid",
          .derivative = PARTIAL(g * (y * (1 - y))))
OPERATION(silu, 1, kPromoted, kFloat, .device = "a / (1 + ::exp(-a))", .aten = "silu",
          .derivative = PARTIAL(g * gate_slope(a, a)))
OPERATION(gelu, 1, kPromoted, kFloat, .device = "a * T(0.5) * (1 + ::erf(a * T(0.70710678118654752)))",
          .aten = "gelu", .derivative = PARTIAL(g * gelu_slope(a)))
// 0.5 (1 + tanh y) is sigmoid 2y, which does not cancel for a negative argument.
OPERATION(gelu_tanh, 1, kPromoted, kFloat,
          .device = "a / (1 + ::exp(T(-1.5957691216057307) * ::fma(T(0.044715) * a, a * a, a)))",
          .derivative = PARTIAL(g * gelu_tanh_slope(a)))

// Functions that are composed of those above.
OPERATION(square, 1, kComposite, kAny, .autocast = "pow.Tensor_Scalar",
          .composite = COMPOSITE(apply(Op::pow, a, a.builder->integer(2))))
OPERATION(squared_difference, 2, kComposite, kAny, .numbers = kPrecise, .autocast = "pow.Tensor_Scalar",
          .composite = COMPOSITE((a - b) * (a - b)))
OPERATION(add_scaled, 3, kComposite, kAny, .numbers = kPrecise,
          .composite = COMPOSITE(scaled(Op::add, a, b, c)))
OPERATION(sub_scaled, 3, kComposite, kAny, .numbers = kPrecise,
          .composite = COMPOSITE(scaled(Op::sub, a, b, c)))
OPERATION(clamp, 3, kComposite, kAny, .composite = COMPOSITE(clamped(a, b, c)))
OPERATION(masked_fill, 3, kComposite, kAny, .composite = COMPOSITE(filled(a, b, c)))
OPERATION(logical_and, 2, kComposite, kAny, .composite = COMPOSITE(truth(a) & truth(b)))
OPERATION(logical_or, 2, kComposite, kAny, .composite = COMPOSITE(truth(a) | truth(b)))
OPERATION(logical_xor, 2, kComposite, kAny,
          .composite = COMPOSITE(apply(Op::bitwise_xor, truth(a), truth(b))))
OPERATION(logical_not, 1, kComposite, kAny, .composite = COMPOSITE(apply(Op::bitwise_not, truth(a))))
OPERATION(swiglu, 2, kComposite, kAny, .composite = COMPOSITE(gated(Op::silu, a, b)))
OPERATION(geglu, 2, kComposite, kAny, .composite = COMPOSITE(gated(Op::gelu, a, b)))
OPERATION(geglu_tanh, 2, kComposite, kAny, .composite = COMPOSITE(gated(Op::gelu_tanh, a, b)))

// Reductions. `device` names a combiner of kernels/combiners.cuh or kernels/rescaled.cuh.
OPERATION(sum, 1, kAccumulation, kReal | kComplex, .linear = {kA}, .autocast = "sum", .device = "Sum",
          .derivative = PARTIAL(g))
OPERATION(mean, 1, kReduction, kFloat, .linear = {kA}, .device = "Mean",
          .derivative = PARTIAL(g / count()))
OPERATION(prod, 1, kAccumulation, kReal, .autocast = "prod", .device = "Product",
          .derivative = PARTIAL(g * product_of_others(a, dims)))
OPERATION(amax, 1, kReduction, kReal, .device = "Max", .derivative = extreme_partial)
OPERATION(amin, 1, kReduction, kReal, .device = "Min", .derivative = extreme_partial)
OPERATION(any, 1, kTruthReduction, kReal, .device = "Any")
OPERATION(all, 1, kTruthReduction, kReal, .device = "All")
OPERATION(argmax, 1, kArgReduction, kNumeric, .device = "ArgMax")
OPERATION(argmin, 1, kArgReduction, kNumeric, .device = "ArgMin")
OPERATION(logsumexp, 1, kFloatingReduction, kReal, .autocast = "logsumexp", .device = "LogSumExp",
          .derivative = PARTIAL(g * apply(Op::exp, a - y)))
// Of magnitudes, for an order that is finite and not zero.
OPERATION(norm, 2, kReduction, kFloat, .derivative = norm_partial)
OPERATION(vector_norm, 2, kReduction, kFloat, .autocast = "linalg_vector_norm",
          .composite = COMPOSITE(vector_norm(a, b, dims)))
OPERATION(nansum, 1, kAccumulation, kReal,
          .composite = COMPOSITE(reduce(Op::sum, nan_replaced(a, 0), dims)))
OPERATION(nanprod, 1, kAccumulation, kReal, .autocast = "prod",
          .composite = COMPOSITE(reduce(Op::prod, nan_replaced(a, 1), dims)))
OPERATION(sum_square, 1, kAccumulation, kReal, .autocast = "sum",
          .composite = COMPOSITE(reduce(Op::sum, a * a, dims)))

// clang-format on
