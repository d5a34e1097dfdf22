// The host version of csrc/kernels/intrinsics.cuh, and of the math functions that NVRTC builds in.
#pragma once

#include "base.cuh"
#include "machine.h"

#define SINGE_FN inline
#define SINGE_OUTLINED inline
#define SINGE_KERNEL(name, Kernel, min_blocks)                        \
  extern "C" const unsigned emulated_threads = singe::kThreads;       \
  extern "C" const unsigned emulated_cluster = singe::kClusterBlocks; \
  extern "C" void emulated_kernel(const void* parameters) {           \
    Kernel kernel;                                                    \
    memcpy(&kernel, parameters, sizeof kernel);                       \
    kernel.run();                                                     \
  }

#define memcpy __builtin_memcpy

#define SINGE_MATH(name, parameters, arguments)                         \
  template <class T>                                                    \
  T name parameters {                                                   \
    if constexpr (sizeof(T) == 4) return __builtin_##name##f arguments; \
    return __builtin_##name arguments;                                  \
  }
#define SINGE_MATH1(name) SINGE_MATH(name, (T x), (x))
#define SINGE_MATH2(name) SINGE_MATH(name, (T x, T y), (x, y))
// clang-format off
SINGE_MATH1(fabs) SINGE_MATH1(floor) SINGE_MATH1(ceil) SINGE_MATH1(trunc) SINGE_MATH1(rint)
SINGE_MATH1(sqrt) SINGE_MATH1(cbrt) SINGE_MATH1(exp) SINGE_MATH1(expm1) SINGE_MATH1(log)
SINGE_MATH1(log1p) SINGE_MATH1(sin) SINGE_MATH1(cos) SINGE_MATH1(tanh) SINGE_MATH1(erf)
SINGE_MATH1(erfc) SINGE_MATH1(lgamma) SINGE_MATH1(tgamma) SINGE_MATH1(exp2) SINGE_MATH1(log2)
SINGE_MATH1(log10) SINGE_MATH1(tan) SINGE_MATH1(asin) SINGE_MATH1(acos) SINGE_MATH1(atan)
SINGE_MATH1(sinh) SINGE_MATH1(cosh) SINGE_MATH1(asinh) SINGE_MATH1(acosh) SINGE_MATH1(atanh)
SINGE_MATH1(round) SINGE_MATH1(logb) SINGE_MATH2(nextafter) SINGE_MATH2(fdim) SINGE_MATH2(remainder)
SINGE_MATH2(pow) SINGE_MATH2(hypot) SINGE_MATH2(atan2) SINGE_MATH2(fmod) SINGE_MATH2(fmax)
SINGE_MATH2(fmin) SINGE_MATH2(copysign) SINGE_MATH(fma, (T x, T y, T z), (x, y, z))
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
// clang-format on

// C has none. Newton's method climbs to it from zero without overshooting.
template <class T>
T erfinv(T y) {
  const double size = fabs(y);
  if (!(size < 1)) return size == 1 ? y * T(__builtin_inf()) : T(__builtin_nan(""));
  double x = 0;
  for (int step = 0; step < 50; ++step)
    x += (size < 0.5 ? size - erf(x) : erfc(x) - (1 - size)) * exp(x * x) * 0.886226925452758;
  return copysign(T(x), y);
}

namespace singe {

inline u32 thread_index() { return emulated_thread(); }
inline u32 block_index() { return emulated_block(); }
inline void sync_block() { emulated_exchange(0, true); }
inline void sync_warp() { emulated_exchange(0, false); }
inline void wait_for_previous_kernel() { emulated_wait_for_previous_kernel(); }
inline void fail_assertion(const char* condition) { emulated_fail_assertion(condition); }

inline bool any_in_block(bool vote) {
  const u32* votes = emulated_exchange(vote, true);
  for (u32 thread = 0; thread < kThreads; ++thread) vote |= votes[thread];
  return vote;
}

inline u32 ballot(bool vote) {
  const u32* votes = emulated_exchange(vote, false);
  u32 mask = 0;
  for (u32 lane = 0; lane < kWarpSize; ++lane) mask |= votes[lane] << lane;
  return mask;
}

inline u32 shuffle_xor(u32 word, u32 lane_mask) {
  return emulated_exchange(word, false)[(thread_index() ^ lane_mask) % kWarpSize];
}

inline u32 shuffle(u32 word, u32 lane) { return emulated_exchange(word, false)[lane % kWarpSize]; }

inline void release_next_kernel() {}
inline void prefetch_to_l2(const void*) {}

// A stale value may be anything.
template <class Int>
Int peek(const Int*) {
  return -1;
}

template <int kBytes, Caching kCaching = Caching::kPlain>
Words<kBytes> load_global(const void* from) {
  Words<kBytes> words;
  emulated_load(&words, from, kBytes, kCaching >= Caching::kConstant);
  return words;
}

template <int kBytes>
void store_global(void* to, Words<kBytes> words) {
  emulated_store(to, &words, kBytes);
}

template <int kBytes>
Words<kBytes> load_shared(u32 offset) {
  Words<kBytes> words;
  emulated_load_shared(&words, offset, kBytes);
  return words;
}

template <int kBytes>
void store_shared(u32 offset, Words<kBytes> words) {
  emulated_store_shared(offset, &words, kBytes);
}

inline void expect_bytes(u32 barrier, u32 bytes) { store_shared<8>(barrier, {bytes}); }
inline void sync_cluster() { emulated_sync_cluster(); }
inline void wait_for_bytes(u32 barrier) { emulated_receive(barrier); }
inline void store_in_block(u32 block, u32 offset, u64 word, u32 barrier) {
  emulated_send(block, offset, word, barrier);
}

template <bool kAhead>
void stage_async(u32 offset, const void* from) {
  emulated_stage(offset, from);
}
inline void wait_for_staging() { emulated_wait_for_staging(); }

template <class T>
const T* through_l1(const T* parameter) {
  return parameter;
}

template <class Int>
Int computed_here(Int offset) {
  return offset;
}

// Fibers switch only at barriers, so every access is atomic.
inline u64 atomic_load(const u64* word) {
  u64 value;
  emulated_load(&value, word, 8, false);
  return value;
}

inline void atomic_replace(u64* word, u64 expected, u64 value) {
  if (atomic_load(word) == expected) emulated_store(word, &value, 8);
}

inline u64 atomic_increment(u64* word) {
  const u64 before = atomic_load(word);
  atomic_replace(word, before, before + 1);
  return before;
}

inline u32 count_bits(u32 word) { return __builtin_popcount(word); }
inline u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
inline u64 multiply_high(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }
inline u32 funnel_shift(u32 low, u32 high, u32 shift) {
  return (u64(high) << 32 | low) >> shift % 32;
}

inline f32 half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u16 float_to_half(f32 value) { return __builtin_bit_cast(u16, _Float16(value)); }

inline u16 float_to_bfloat(f32 value) {
  const u32 bits = __builtin_bit_cast(u32, value);
  const u32 kept = bits >> 16, dropped = bits & 0xffff;
  return value != value ? 0x7fff : kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2));
}

inline u32 floats_to_halves(f32 low, f32 high) {
  return float_to_half(low) | u32(float_to_half(high)) << 16;
}

inline u32 floats_to_bfloats(f32 low, f32 high) {
  return float_to_bfloat(low) | u32(float_to_bfloat(high)) << 16;
}

// So the emulator runs the software codec, which no test on a recent GPU reaches.
constexpr bool kRoundsToFloat8 = false;
template <int kMantissaBits>
u32 float_to_float8(f32 value);

constexpr bool kHasTensorCores = true;

template <bool kBfloat>
void mma_16x8x16(f32 (&sums)[4], Words<8> upper, Words<8> lower, Words<8> column) {
  const auto element = [](u32 word, int half) {
    const u16 bits = word >> 16 * half;
    return kBfloat ? __builtin_bit_cast(f32, u32(bits) << 16) : half_to_float(bits);
  };
  const u32 quad = thread_index() % kWarpSize / 4, lane = thread_index() % 4;
  for (int w = 0; w < 2; ++w) {
    u32 rows[2][kWarpSize], columns[kWarpSize];
    memcpy(rows[0], emulated_exchange(upper.word[w], false), sizeof columns);
    memcpy(rows[1], emulated_exchange(lower.word[w], false), sizeof columns);
    memcpy(columns, emulated_exchange(column.word[w], false), sizeof columns);
    for (int s = 0; s < 4; ++s) {
      const u32 *a = rows[s / 2] + 4 * quad, *b = columns + 4 * (2 * lane + s % 2);
      for (int k = 0; k < 8; ++k) sums[s] += element(a[k / 2], k % 2) * element(b[k / 2], k % 2);
    }
  }
}

inline f32 max_or_nan(f32 a, f32 b) {
  return a != a || b != b ? a + b : a == b && a == 0 ? a + b : fmax(a, b);
}

inline f32 flushed(f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }
inline f32 rough_exp2(f32 x) { return flushed(__builtin_exp2f(x)); }
inline f32 rough_log2(f32 x) { return __builtin_log2f(flushed(x)); }
inline f32 rough_reciprocal(f32 x) { return flushed(1 / flushed(x)); }
inline f32 rough_sqrt(f32 x) { return __builtin_sqrtf(flushed(x)); }

inline u32 max_in_warp(u32 word) {
  const u32* words = emulated_exchange(word, false);
  for (u32 lane = 0; lane < kWarpSize; ++lane) word = words[lane] > word ? words[lane] : word;
  return word;
}

inline u32 sum_in_warp(u32 word) {
  const u32* words = emulated_exchange(word, false);
  u32 sum = 0;
  for (u32 lane = 0; lane < kWarpSize; ++lane) sum += words[lane];
  return sum;
}

inline u32 increment_shared(u32 offset) {
  const u32 before = load_shared<4>(offset).word[0];
  store_shared<4>(offset, {before + 1});
  return before;
}

inline u32 lowest_set_bit(u32 word) { return __builtin_ctz(word); }

}  // namespace singe
