// Element types, and torch's rules for mixing them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace singe {

// clang-format off
enum class DType : uint8_t {
  Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64, C32, C64, C128,
  F8E4M3FN, F8E5M2, F8E4M3FNUZ, F8E5M2FNUZ, F8E8M0FNU,
  U128,  // the widest unit of a copy; no tensor has it
};
// clang-format on

// Bits, so that an operation can name a set of them.
enum Category : uint8_t {
  kBool = 1,
  kUnsigned = 2,
  kSigned = 4,
  kFloat = 8,
  kComplex = 16,
  kFloat8 = 32,

  kInteger = kUnsigned | kSigned,
  kIntegral = kBool | kInteger,
  kNumeric = kInteger | kFloat,
  kReal = kIntegral | kFloat,
  kDifferentiable = kFloat | kComplex | kFloat8,
  kAny = kIntegral | kDifferentiable,
};

struct DTypeTraits {
  std::string_view name;  // torch's, which programs use too
  std::string_view device_type;
  int size;
  Category category;
};

inline constexpr DTypeTraits kDTypes[] = {
    {"bool", "bool", 1, kBool},
    {"uint8", "u8", 1, kUnsigned},
    {"uint16", "u16", 2, kUnsigned},
    {"uint32", "u32", 4, kUnsigned},
    {"uint64", "u64", 8, kUnsigned},
    {"int8", "i8", 1, kSigned},
    {"int16", "i16", 2, kSigned},
    {"int32", "i32", 4, kSigned},
    {"int64", "i64", 8, kSigned},
    {"float16", "f16", 2, kFloat},
    {"bfloat16", "bf16", 2, kFloat},
    {"float32", "f32", 4, kFloat},
    {"float64", "f64", 8, kFloat},
    {"complex32", "c32", 4, kComplex},
    {"complex64", "c64", 8, kComplex},
    {"complex128", "c128", 16, kComplex},
    {"float8_e4m3fn", "f8e4m3fn", 1, kFloat8},
    {"float8_e5m2", "f8e5m2", 1, kFloat8},
    {"float8_e4m3fnuz", "f8e4m3fnuz", 1, kFloat8},
    {"float8_e5m2fnuz", "f8e5m2fnuz", 1, kFloat8},
    {"float8_e8m0fnu", "f8e8m0fnu", 1, kFloat8},
    {"uint128", "u128", 16, kUnsigned},
};

constexpr const DTypeTraits& traits(DType dtype) { return kDTypes[static_cast<int>(dtype)]; }
constexpr int size_of(DType dtype) { return traits(dtype).size; }
constexpr bool is_in(DType dtype, int categories) { return traits(dtype).category & categories; }

std::optional<DType> dtype_named(std::string_view name);

// The type that a copy moves `bytes` at a time in.
DType unsigned_of_size(int bytes);

// The type that arithmetic on `dtype` runs in: float32 for the narrower floats.
DType computed(DType dtype);

// As torch.promote_types. Where torch has no rule, for uint16, uint32 and uint64, as NumPy.
DType promote(DType a, DType b);

// The result when `weak` (a number or a 0-d tensor) meets `strong`: it counts only if it is of a
// higher category.
DType promote_weak(DType strong, DType weak);

}  // namespace singe
