// The operations of a program. Each has a row here, a device function of the same name in
// kernels/math.cuh, a rule in partials.cpp and a definition in ops/portable_operations.cpp.
#pragma once

#include <optional>
#include <string_view>

#include "program/dtype.h"

namespace singe {

enum class Typing : uint8_t {
  Leaf,       // inputs, constants and casts, which state their dtype
  Promoted,   // runs in the common dtype of its arguments
  Floating,   // the same, but integers become the default float
  Predicate,  // runs in the common dtype, and gives bool
  Row,        // reduces over the last dim, and gives every element the result
  Selection,  // a condition and two values that pass through untouched
};

// What happens to a number, or a 0-d tensor, that meets float16 or bfloat16.
enum class Numbers : uint8_t {
  Rounded,  // to the half type, so that `x == 0.1` holds for the half nearest 0.1
  Precise,  // kept in float32, so that `x * 1e-9` is not zero
};

// clang-format off
//  name                 arity typing     accepts             numbers
#define SINGE_OPERATIONS(X)                                          \
  X(input,               0, Leaf,      kAny,               Precise)  \
  X(constant,            0, Leaf,      kAny,               Precise)  \
  X(cast,                1, Leaf,      kAny,               Precise)  \
  X(where,               3, Selection, kAny,               Rounded)  \
  X(add,                 2, Promoted,  kReal | kComplex,   Precise)  \
  X(sub,                 2, Promoted,  kNumeric,           Precise)  \
  X(mul,                 2, Promoted,  kReal,              Precise)  \
  X(div,                 2, Floating,  kReal,              Precise)  \
  X(div_trunc,           2, Promoted,  kNumeric,           Precise)  \
  X(div_floor,           2, Promoted,  kNumeric,           Precise)  \
  X(fmod,                2, Promoted,  kNumeric,           Rounded)  \
  X(remainder,           2, Promoted,  kNumeric,           Rounded)  \
  X(pow,                 2, Promoted,  kNumeric,           Rounded)  \
  X(pow_number,          2, Promoted,  kReal,              Rounded)  \
  X(hypot,               2, Promoted,  kFloat,             Rounded)  \
  X(atan2,               2, Floating,  kReal,              Rounded)  \
  X(logaddexp,           2, Promoted,  kFloat,             Rounded)  \
  X(xlogy,               2, Floating,  kReal,              Rounded)  \
  X(maximum,             2, Promoted,  kReal,              Rounded)  \
  X(minimum,             2, Promoted,  kReal,              Rounded)  \
  X(clamp_min,           2, Promoted,  kReal,              Rounded)  \
  X(clamp_max,           2, Promoted,  kReal,              Rounded)  \
  X(fma,                 3, Promoted,  kReal,              Precise)  \
  X(lerp,                3, Promoted,  kFloat,             Precise)  \
  X(eq,                  2, Predicate, kReal,              Rounded)  \
  X(ne,                  2, Predicate, kReal,              Rounded)  \
  X(lt,                  2, Predicate, kReal,              Rounded)  \
  X(le,                  2, Predicate, kReal,              Rounded)  \
  X(gt,                  2, Predicate, kReal,              Rounded)  \
  X(ge,                  2, Predicate, kReal,              Rounded)  \
  X(bitwise_and,         2, Promoted,  kIntegral,          Rounded)  \
  X(bitwise_or,          2, Promoted,  kIntegral,          Rounded)  \
  X(bitwise_xor,         2, Promoted,  kIntegral,          Rounded)  \
  X(bitwise_left_shift,  2, Promoted,  kInteger,           Rounded)  \
  X(bitwise_right_shift, 2, Promoted,  kInteger,           Rounded)  \
  X(bitwise_not,         1, Promoted,  kIntegral,          Rounded)  \
  X(neg,                 1, Promoted,  kNumeric,           Rounded)  \
  X(abs,                 1, Promoted,  kNumeric,           Rounded)  \
  X(sign,                1, Promoted,  kReal,              Rounded)  \
  X(floor,               1, Promoted,  kNumeric,           Rounded)  \
  X(ceil,                1, Promoted,  kNumeric,           Rounded)  \
  X(trunc,               1, Promoted,  kNumeric,           Rounded)  \
  X(round,               1, Promoted,  kNumeric,           Rounded)  \
  X(relu,                1, Promoted,  kNumeric,           Rounded)  \
  X(reciprocal,          1, Floating,  kReal,              Rounded)  \
  X(sqrt,                1, Floating,  kReal,              Rounded)  \
  X(rsqrt,               1, Floating,  kReal,              Rounded)  \
  X(exp,                 1, Floating,  kReal,              Rounded)  \
  X(expm1,               1, Floating,  kReal,              Rounded)  \
  X(log,                 1, Floating,  kReal,              Rounded)  \
  X(log1p,               1, Floating,  kReal,              Rounded)  \
  X(sin,                 1, Floating,  kReal,              Rounded)  \
  X(cos,                 1, Floating,  kReal,              Rounded)  \
  X(tanh,                1, Floating,  kReal,              Rounded)  \
  X(erf,                 1, Floating,  kReal,              Rounded)  \
  X(sigmoid,             1, Floating,  kReal,              Rounded)  \
  X(silu,                1, Promoted,  kFloat,             Rounded)  \
  X(gelu,                1, Promoted,  kFloat,             Rounded)  \
  X(gelu_tanh,           1, Promoted,  kFloat,             Rounded)  \
  X(row_sum,             1, Row,       kFloat,             Rounded)  \
  X(row_max,             1, Row,       kFloat,             Rounded)  \
  X(isnan,               1, Predicate, kReal,              Rounded)  \
  X(isinf,               1, Predicate, kReal,              Rounded)  \
  X(isfinite,            1, Predicate, kReal,              Rounded)
// clang-format on

enum class Op : uint8_t {
#define SINGE_ENUMERATOR(name, ...) name,
  SINGE_OPERATIONS(SINGE_ENUMERATOR)
#undef SINGE_ENUMERATOR
};

struct OpTraits {
  std::string_view name;
  int arity;
  Typing typing;
  int accepts;
  Numbers numbers;
};

inline constexpr OpTraits kOperations[] = {
#define SINGE_ROW(name, arity, typing, accepts, numbers) \
  {#name, arity, Typing::typing, accepts, Numbers::numbers},
    SINGE_OPERATIONS(SINGE_ROW)
#undef SINGE_ROW
};

constexpr const OpTraits& traits(Op op) { return kOperations[static_cast<int>(op)]; }

constexpr bool is_row_step(Op op) { return traits(op).typing == Typing::Row; }

// What a reduction does with the values of a program: the combiners of kernels/combiners.cuh.
// clang-format off
enum class Combiner : uint8_t {
  none, sum, mean, prod, amax, amin, any, all, argmax, argmin, logsumexp, norm,
};
// clang-format on

// For each combiner, the reduction of a program's text that is no more than it.
inline constexpr std::string_view kCombinerNames[] = {
    "",    "sum", "mean",   "prod",   "amax",      "amin",
    "any", "all", "argmax", "argmin", "logsumexp", "vector_norm"};

constexpr bool finds_position(Combiner combiner) {
  return combiner == Combiner::argmax || combiner == Combiner::argmin;
}

}  // namespace singe
