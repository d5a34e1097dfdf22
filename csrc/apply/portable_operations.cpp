#include "apply/portable.h"
#include "backend/backend.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

// ATen has no multiply-add that rounds once. float64 holds a product of float32s exactly, but has
// nothing wider itself, so it goes through the C library. Inductor has one of its own.
Tensor fused_multiply_add(const Tensor& a, const Tensor& b, const Tensor& c) {
  if (is_traced() && a.is_floating_point()) {
    torch::jit::Stack stack = {a, b, c};
    find_op("prims::fma").callBoxed(stack);
    return stack[0].toTensor();
  }
  if (a.scalar_type() == at::kFloat && !a.is_mps()) {
    return (a.to(at::kDouble) * b.to(at::kDouble) + c.to(at::kDouble)).to(at::kFloat);
  }
  if (a.scalar_type() != at::kDouble) return a * b + c;
  const Tensor operands = at::stack(at::broadcast_tensors({a, b, c})).cpu().contiguous();
  const int64_t count = operands.numel() / 3;
  double* values = operands.data_ptr<double>();
  for (int64_t i = 0; i < count; ++i)
    values[i] = std::fma(values[i], values[count + i], values[2 * count + i]);
  return operands[0].to(a.device());
}

Tensor power_of_number(const Tensor& base, const Tensor& exponent) {
  if (base.scalar_type() == at::kBool) return base.logical_or(exponent.logical_not());
  const Tensor general = at::where(exponent.eq(2), base * base, base.pow(exponent));
  if (!base.is_floating_point()) return general;
  // For a number, torch takes these as roots, which differ from powers at -0 and -inf.
  return at::where(exponent.eq(0.5), base.sqrt(),
                   at::where(exponent.eq(-0.5), base.rsqrt(), general));
}

Tensor shift_right_u64(const Tensor& bits, const Tensor& count) {
  const Tensor halved =
      bits.bitwise_right_shift(1).bitwise_and(std::numeric_limits<int64_t>::max());
  return at::where(count.eq(0), bits, halved.bitwise_right_shift(count - 1));
}

// Dividing half the numerator is a signed division, and leaves at most one divisor over.
Tensor divide_u64(const Tensor& a, const Tensor& b) {
  const Tensor huge = b.lt(0);
  const Tensor half = shift_right_u64(a, at::ones_like(b)).div(at::where(huge, 1, b), "trunc");
  const Tensor quotient = at::where(huge, 0, half * 2);
  return quotient + flip_sign(a - quotient * b).ge(flip_sign(b));
}

// What differs for uint64 from the signed operation on the same bits.
std::optional<Tensor> unsigned_operation(Op op, const Tensor& a, const Tensor& b) {
  switch (op) {
    case Op::lt:
    case Op::le:
    case Op::gt:
    case Op::ge: return portable_operation(op, DType::I64, {flip_sign(a), flip_sign(b)});
    case Op::maximum:
    case Op::minimum:
    case Op::clamp_min:
    case Op::clamp_max:
      return flip_sign(portable_operation(op, DType::I64, {flip_sign(a), flip_sign(b)}));
    case Op::div_trunc:
    case Op::div_floor: return divide_u64(a, b);
    case Op::fmod:
    case Op::remainder: return a - divide_u64(a, b) * b;
    case Op::bitwise_right_shift: return shift_right_u64(a, b);
    case Op::abs:
    case Op::relu: return a.clone();
    case Op::sign: return a.ne(0).to(at::kLong);
    case Op::pow:
    case Op::pow_number: {
      // Past 2^62 an exponent only counts modulo 2^62, as long as it stays large.
      constexpr int64_t kPeriod = int64_t(1) << 62;
      return a.pow(at::where(b.lt(0), b.bitwise_and(kPeriod - 1).bitwise_or(kPeriod), b));
    }
    default: return std::nullopt;
  }
}

// Compiled code leaves a count outside the width undefined.
Tensor shift(Op op, const Tensor& a, const Tensor& count) {
  const int last = 8 * a.element_size() - 1;
  const Tensor inside = count.ge(0).logical_and(count.le(last));
  const Tensor safe = at::where(inside, count, last);
  if (op == Op::bitwise_left_shift) return at::where(inside, a.bitwise_left_shift(safe), 0);
  const Tensor shifted = a.bitwise_right_shift(safe);
  return a.is_signed() ? shifted : at::where(inside, shifted, 0);
}

// The most negative integer over -1 traps on a CPU. Compiled code cannot raise for a divisor of
// zero as ATen does, so it gives the kernels' answer.
Tensor integer_division(Op op, const Tensor& a, const Tensor& b) {
  const Tensor unusual = is_traced() ? b.eq(-1).logical_or(b.eq(0)) : b.eq(-1);
  const Tensor divisor = at::where(unusual, 1, b);
  if (op == Op::fmod) return a.fmod(divisor);
  if (op == Op::remainder) return a.remainder(divisor);
  return at::where(unusual, a * b, a.div(divisor, op == Op::div_floor ? "floor" : "trunc"));
}

// A CPU's vectorised fmod fails where the quotient overflows, so that is taken down in steps.
Tensor float_fmod(const Tensor& a, const Tensor& b) {
  if (a.is_cuda() || b.is_cuda()) return a.fmod(b);
  const double step = a.scalar_type() == at::kDouble ? 0x1p720 : 0x1p96;
  const Tensor coarse = b * step;
  return a.fmod(coarse * step).fmod(coarse).fmod(b);
}

// From the exact rest, as the kernels do it. Inductor's own forms round a quotient first, and its
// float32 division is approximate.
Tensor float_division(Op op, const Tensor& a, const Tensor& b) {
  if (op == Op::div_trunc) {
    const ScalarType type = a.scalar_type(), wide = is_traced() ? at::kDouble : type;
    return (a.to(wide) / b.to(wide)).to(type).trunc();
  }
  const Tensor rest = float_fmod(a, b);
  if (op == Op::fmod) return rest;
  const Tensor rounds_away = rest.ne(0).logical_and(rest.lt(0).ne(b.lt(0)));
  if (op == Op::remainder) return at::where(rounds_away, rest + b, rest);
  const Tensor quotient = a / b, near = (a - rest) / b - rounds_away.to(a.scalar_type());
  const Tensor whole = near.floor(), nearest = at::where((near - whole).gt(0.5), whole + 1, whole);
  return at::where(b.eq(0), quotient, at::where(near.eq(0), quotient * 0, nearest));
}

// `where` lacks some of the dtypes that only move.
Tensor choose(const Tensor& condition, const Tensor& a, const Tensor& b) {
  const ScalarType bits = movable_as(a.scalar_type());
  return viewed_as(at::where(condition, viewed_as(a, bits), viewed_as(b, bits)), a.scalar_type());
}

Tensor call_aten(Op op, c10::ArrayRef<Tensor> arguments) {
  const c10::OperatorHandle& handle = find_op("aten::" + std::string(traits(op).aten));
  torch::jit::Stack stack(arguments.begin(), arguments.end());
  for (const c10::Argument& option : c10::ArrayRef(handle.schema().arguments()).slice(stack.size()))
    stack.push_back(*option.default_value());
  handle.callBoxed(stack);
  return stack[0].toTensor();
}

}  // namespace

Tensor portable_operation(Op op, DType dtype, c10::ArrayRef<Tensor> arguments) {
  const Tensor &a = arguments[0], &b = arguments[arguments.size() > 1], &c = arguments.back();
  if (dtype == DType::U64) {
    if (std::optional<Tensor> result = unsigned_operation(op, a, b)) return *result;
  }
  if (!traits(op).aten.empty()) return call_aten(op, arguments);
  switch (op) {
    case Op::where: return choose(a, b, c);
    case Op::gelu_tanh: return at::gelu(a, "tanh");
    case Op::fma: return fused_multiply_add(a, b, c);
    case Op::pow_number: return power_of_number(a, b);
    case Op::bitwise_left_shift:
    case Op::bitwise_right_shift: return shift(op, a, b);
    case Op::div_trunc:
    case Op::div_floor:
    case Op::fmod:
    case Op::remainder:
      if (dtype == DType::U8)
        return integer_division(op, a.to(at::kShort), b.to(at::kShort)).to(at::kByte);
      return is_in(dtype, kFloat) ? float_division(op, a, b) : integer_division(op, a, b);
    default: TORCH_INTERNAL_ASSERT(false, traits(op).name, " has no decomposition");
  }
}

}  // namespace singe
