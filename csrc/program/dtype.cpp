#include "program/dtype.h"

#include <algorithm>
#include <string>

#include "support/refusal.h"

namespace singe {
namespace {

int rank_of(DType dtype) {
  return is_in(dtype, kBool) ? 0 : is_in(dtype, kInteger) ? 1 : is_in(dtype, kComplex) ? 3 : 2;
}

DType complex_holding(DType real) {
  return real == DType::F16 ? DType::C32 : real == DType::F64 ? DType::C128 : DType::C64;
}

DType part_of(DType dtype) {
  if (!is_in(dtype, kComplex)) return dtype;
  return dtype == DType::C32 ? DType::F16 : dtype == DType::C64 ? DType::F32 : DType::F64;
}

DType promote_mixed_signs(DType unsigned_type, DType signed_type) {
  if (size_of(signed_type) > size_of(unsigned_type)) return signed_type;
  switch (unsigned_type) {
    case DType::U8: return DType::I16;
    case DType::U16: return DType::I32;
    case DType::U32: return DType::I64;
    default: return DType::F64;
  }
}

}  // namespace

std::optional<DType> dtype_named(std::string_view name) {
  for (int index = 0; index < static_cast<int>(DType::U128); ++index) {
    if (kDTypes[index].name == name) return static_cast<DType>(index);
  }
  return std::nullopt;
}

DType unsigned_of_size(int bytes) {
  switch (bytes) {
    case 1: return DType::U8;
    case 2: return DType::U16;
    case 4: return DType::U32;
    case 8: return DType::U64;
    default: return DType::U128;
  }
}

DType computed(DType dtype) {
  if (dtype == DType::C32) return DType::C64;
  return is_in(dtype, kFloat | kFloat8) && size_of(dtype) < 4 ? DType::F32 : dtype;
}

DType promote(DType a, DType b) {
  if (a == b) return a;
  if (is_in(a, kFloat8) || is_in(b, kFloat8)) {
    throw Refusal("float8 dtypes do not promote, but got " + std::string(traits(a).name) + " and " +
                  std::string(traits(b).name));
  }
  if (is_in(a, kComplex) || is_in(b, kComplex)) {
    return complex_holding(promote(part_of(a), part_of(b)));
  }
  if (rank_of(a) != rank_of(b)) return rank_of(a) > rank_of(b) ? a : b;
  if (traits(a).category != traits(b).category) {
    return is_in(a, kUnsigned) ? promote_mixed_signs(a, b) : promote_mixed_signs(b, a);
  }
  if (size_of(a) == size_of(b)) return DType::F32;  // float16 and bfloat16
  return size_of(a) > size_of(b) ? a : b;
}

DType promote_weak(DType strong, DType weak) {
  if (rank_of(weak) <= rank_of(strong)) return strong;
  return is_in(strong, kFloat) ? complex_holding(strong) : weak;
}

}  // namespace singe
