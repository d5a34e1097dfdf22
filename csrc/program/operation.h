// What a row of operation_table.h says about an operation.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "program/dtype.h"

namespace singe {

// A set of dims. Bit 0 is the last dim, since operands line up from there when they broadcast.
using DimMask = uint64_t;

constexpr DimMask last_dims(int count) {
  return count >= 64 ? ~DimMask(0) : (DimMask(1) << count) - 1;
}

enum class Op : uint8_t {
#define OPERATION(name, ...) name,
#include "program/operation_table.h"
#undef OPERATION
};

enum class Typing : uint8_t {
  kLeaf,       // inputs, constants and casts, which state their dtype
  kIdentity,   // its first argument, bit for bit
  kSelection,  // a condition, and two values that pass through untouched
  kPromoted,   // runs in the common dtype of its arguments
  kFloating,   // the same, but integers become the default float
  kPredicate,  // runs in the common dtype, and gives bool
  kComposite,  // whatever its parts give
  kGather,     // elements of its first argument, along one dim

  kReduction,          // keeps the dtype of its argument
  kAccumulation,       // the same, but integers become 64 bits wide
  kFloatingReduction,  // the same, but integers become the default float
  kTruthReduction,     // gives bool, or uint8 for uint8
  kArgReduction,       // gives an int64 position
};

// What happens to a number, or a 0-d tensor, that meets float16 or bfloat16.
enum class Numbers : uint8_t {
  kRounded,  // to the half type, so that `x == 0.1` holds for the half nearest 0.1
  kPrecise,  // kept in float32, so that `x * 1e-9` is not zero
};

// The bits of a set of arguments.
inline constexpr uint8_t kA = 1, kB = 2, kC = 4;

struct Value;
struct Partial;

struct Operation {
  std::string_view name;
  int arity;
  Typing typing;
  int accepts;  // categories of dtype
  Numbers numbers = Numbers::kRounded;
  // The sets of arguments in which it is linear, while the others stand still.
  std::array<uint8_t, 2> linear = {};
  // The overload of ATen whose autocast rule it follows.
  std::string_view autocast = "";
  // CUDA C++ of the arguments `a`, `b` and `c`, which have the type `T`. Without it, the operation
  // is the function of its name in kernels/math.cuh.
  std::string_view device = "";
  // The overload of ATen that computes it. Without it, apply/portable_operations.cpp does.
  std::string_view aten = "";
  Value (*derivative)(const Partial&) = nullptr;
  // Builds it from other operations, so that it needs no `device`, `aten` or `derivative`.
  Value (*composite)(std::span<const Value> arguments, DimMask dims) = nullptr;
  // Whether `torch.ops.singe` gets an op of this name, for tensors and numbers, with `out=`.
  bool is_op = false;

  bool reduces() const { return typing >= Typing::kReduction; }
  bool gathers() const { return typing == Typing::kGather; }
};

extern const Operation kOperations[];

inline const Operation& traits(Op op) { return kOperations[static_cast<int>(op)]; }

std::span<const Operation> operations();
std::optional<Op> operation_named(std::string_view name);

}  // namespace singe
