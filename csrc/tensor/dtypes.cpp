#include "tensor/dtypes.h"

#include "tensor/errors.h"

namespace singe {
namespace {

// clang-format off
// In the order of DType.
#define SINGE_SCALAR_TYPES(X)                                                                    \
  X(Bool) X(Byte) X(UInt16) X(UInt32) X(UInt64) X(Char) X(Short) X(Int) X(Long) X(Half)          \
  X(BFloat16) X(Float) X(Double) X(ComplexHalf) X(ComplexFloat) X(ComplexDouble)                 \
  X(Float8_e4m3fn) X(Float8_e5m2) X(Float8_e4m3fnuz) X(Float8_e5m2fnuz) X(Float8_e8m0fnu)
// clang-format on

#define SINGE_ENTRY(name) ScalarType::name,
constexpr ScalarType kScalarTypes[] = {SINGE_SCALAR_TYPES(SINGE_ENTRY)};
#undef SINGE_ENTRY
static_assert(std::size(kScalarTypes) == static_cast<size_t>(DType::U128));

template <class T>
std::array<std::byte, 16> repeated(T value) {
  return singe::repeated(&value, sizeof value);
}

}  // namespace

std::string name_of(ScalarType type) { return std::string(c10::getDtypeNames(type).first); }

ScalarType dtype_argument(const IValue& argument) {
  const int64_t code = argument.toInt();
  SINGE_REQUIRE(0 <= code && code < static_cast<int64_t>(ScalarType::Undefined),
                "expected a torch.dtype for dtype, but got ", code);
  return static_cast<ScalarType>(code);
}

DType dtype_of(ScalarType type) {
  const auto found = std::ranges::find(kScalarTypes, type);
  SINGE_REQUIRE_AS(Unsupported, found != std::end(kScalarTypes), name_of(type),
                   " can only be copied as it is");
  return static_cast<DType>(found - kScalarTypes);
}

ScalarType scalar_type_of(DType dtype) { return kScalarTypes[static_cast<int>(dtype)]; }
DType default_float() { return dtype_of(c10::get_default_dtype_as_scalartype()); }

bool is_opaque(ScalarType type) { return std::ranges::count(kScalarTypes, type) == 0; }

const Program& copy_program(ScalarType from, ScalarType to) {
  if (from != to) return conversion(dtype_of(from), dtype_of(to));
  const DType unit = unsigned_of_size(c10::elementSize(from));
  return conversion(unit, unit);
}

ScalarType movable_as(ScalarType type) {
  const size_t size = c10::elementSize(type);
  const bool is_common = type == at::kBool || type == at::kByte ||
                         (size > 1 && at::isFloatingType(type)) || type == at::kComplexFloat ||
                         type == at::kComplexDouble;
  return is_common   ? type
         : size == 1 ? at::kChar
         : size == 2 ? at::kShort
         : size == 4 ? at::kInt
                     : at::kLong;
}

ProgramInput input_of(const IValue& operand) {
  if (operand.isInt()) return {DType::I64, Kind::number};
  if (operand.isDouble()) return {DType::F64, Kind::number};
  if (!operand.isTensor()) return {dtype_of(operand.toScalar().type()), Kind::number};
  const Tensor& tensor = operand.toTensor();
  return {dtype_of(tensor.scalar_type()), tensor.dim() > 0 ? Kind::tensor : Kind::scalar};
}

std::array<std::byte, 16> repeated(const void* element, size_t size) {
  std::array<std::byte, 16> bits;
  for (size_t at = 0; at < bits.size(); at += size) std::memcpy(&bits[at], element, size);
  return bits;
}

std::array<std::byte, 16> bits_of(const at::Scalar& number, ScalarType type) {
  switch (type) {
#define SINGE_CASE(name) \
  case ScalarType::name: return repeated(number.to##name());
    SINGE_SCALAR_TYPES(SINGE_CASE)
#undef SINGE_CASE
    default:
      SINGE_REQUIRE_AS(Unsupported, number.equal(0), name_of(type), " can only be filled with 0");
      return {};
  }
}

void require_fits(const at::Scalar& number, ScalarType type, const char* argument) {
  if (number.isSymbolic()) return;
  try {
    bits_of(number, type);
  } catch (const Refusal&) {
    throw;
  } catch (const std::exception&) {
    refuse<Refusal>(argument, " cannot be converted to ", name_of(type),
                    " without overflow: ", IValue(number));
  }
}

}  // namespace singe
