// The 8-bit floats, which are only ever converted.
#pragma once

#include "convert.cuh"

namespace singe {

// `kLargest` is the code of the largest finite value, and larger magnitudes become `kOverflow`.
// A format whose NaN is 0x80 has no negative zero.
template <int kMantissaBits, int kBias, u32 kLargest, u32 kOverflow, u32 kNan>
struct Float8 {
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr u32 kRebias = u32(127 - kBias) << 23;
  static constexpr f32 kSubnormalsInOne = f32(1u << (kBias - 1 + kMantissaBits));
  static constexpr u32 kInfinity = kMantissaBits == 2 && kNan != 0x80 ? kLargest + 1 : 0x100;

  u8 bits;

  SINGE_FN f32 widen() const {
    const u32 code = bits & 0x7f;
    f32 magnitude = code >> kMantissaBits ? bit_cast<f32>((code << kDropped) + kRebias)
                                          : f32(code) / kSubnormalsInOne;
    if (code > kLargest || bits == kNan) {
      magnitude = bit_cast<f32>(code == kInfinity ? 0x7f800000u : 0x7fc00000u);
    }
    return bits & 0x80 ? -magnitude : magnitude;
  }

  static SINGE_FN Float8 round(f32 value) {
    const u32 sign = bit_cast<u32>(value) >> 24 & 0x80;
    const u32 magnitude = bit_cast<u32>(value) & 0x7fffffff;
    if constexpr (kRoundsToFloat8 && kNan != 0x80) {
      constexpr f32 kLastInRange = kMantissaBits == 3 ? 464 : 0x1.dffffep15f;
      const u32 saturated = float_to_float8<kMantissaBits>(value);
      return {u8(::fabs(value) > kLastInRange ? saturated + (kOverflow - kLargest) : saturated)};
    }
    if (value != value) return {u8(kNan | sign)};
    u32 code;
    if (magnitude < kRebias + (1u << 23)) {
      code = u32(::rint(::fabs(value) * kSubnormalsInOne));
    } else {
      const u32 to_even = (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
      code = (magnitude - kRebias + to_even) >> kDropped;
    }
    if (code > kLargest) code = kOverflow;
    return {u8(code == 0 && kNan == 0x80 ? 0 : code | sign)};
  }
};

using f8e4m3fn = Float8<3, 7, 0x7e, SINGE_E4M3_SATURATES ? 0x7e : 0x7f, 0x7f>;
using f8e5m2 = Float8<2, 15, 0x7b, 0x7c, 0x7f>;
using f8e4m3fnuz = Float8<3, 8, 0x7f, 0x80, 0x80>;
using f8e5m2fnuz = Float8<2, 16, 0x7f, 0x80, 0x80>;

// A bare exponent: no sign, no zero and no infinity.
struct f8e8m0fnu {
  u8 bits;

  SINGE_FN f32 widen() const {
    return bit_cast<f32>(bits == 0xff ? 0x7fc00000u : bits == 0 ? 1u << 22 : u32(bits) << 23);
  }

  static SINGE_FN f8e8m0fnu round(f32 value) {
    const u32 magnitude = bit_cast<u32>(value) & 0x7fffffff;
    const u32 half = magnitude >> 23 ? 1u << 22 : (1u << 22) - 1;
    return {u8(smaller((magnitude + half) >> 23, 0xffu))};
  }
};

}  // namespace singe
