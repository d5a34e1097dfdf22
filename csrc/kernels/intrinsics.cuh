// Everything that only a GPU can do. The test emulator replaces this one header with its own.
#pragma once

#include "base.cuh"

#define SINGE_FN __device__ __forceinline__
// For functions so long that a copy for each lane of a pack costs more to compile than a call.
#define SINGE_OUTLINED __device__ __noinline__
#if SINGE_CLUSTER_BLOCKS > 1
#define SINGE_CLUSTER __cluster_dims__(SINGE_CLUSTER_BLOCKS, 1, 1)
#else
#define SINGE_CLUSTER
#endif
#define SINGE_KERNEL(name, Kernel, min_blocks)                                            \
  extern "C" __global__ void SINGE_CLUSTER __launch_bounds__(singe::kThreads, min_blocks) \
      name(const __grid_constant__ Kernel kernel) {                                       \
    kernel.run();                                                                         \
  }

namespace singe {

SINGE_FN u32 thread_index() { return threadIdx.x; }
SINGE_FN u32 block_index() { return blockIdx.x; }
SINGE_FN void sync_block() { __syncthreads(); }
SINGE_FN void sync_warp() { __syncwarp(); }
SINGE_FN bool any_in_block(bool vote) { return __syncthreads_or(vote); }
SINGE_FN u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
SINGE_FN u32 shuffle(u32 word, u32 lane) { return __shfl_sync(~0u, word, lane); }
SINGE_FN u32 shuffle_xor(u32 word, u32 lane_mask) { return __shfl_xor_sync(~0u, word, lane_mask); }

// A launch may begin while its predecessor drains, so before this a kernel reads only what is
// constant, and writes nothing.
SINGE_FN void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, and do all that it can before its own wait.
SINGE_FN void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// These two are allowed before the wait. What `peek` gives may be stale, so it is only for hints.
SINGE_FN void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <class Int>
SINGE_FN Int peek(const Int* address) {
  return *static_cast<const volatile Int*>(address);
}

// Ends the kernel, and the host's next CUDA call reports a device-side assertion.
SINGE_FN void fail_assertion(const char* condition) {
  __assertfail(condition, "singe", 0, "kernel", sizeof(char));
}

template <int kBytes, Caching kCaching = Caching::kPlain>
SINGE_FN Words<kBytes> load_global(const void* from) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kCaching == Caching::kWholeLine && kBytes == 16) {
    Words<16> words;
    u32* w = words.word;
    asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from));
    return words;
  } else if constexpr (kCaching >= Caching::kOnce && kBytes == 16) {
    Words<16> words;
    u32* w = words.word;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from));
    return words;
  } else if constexpr (kCaching == Caching::kKeep && kBytes >= 4) {
    Words<kBytes> words;
    u32* w = words.word;
    u64 policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
    if constexpr (kBytes == 4) {
      asm volatile("ld.global.L2::cache_hint.u32 %0, [%1], %2;"
                   : "=r"(w[0])
                   : "l"(from), "l"(policy));
    } else if constexpr (kBytes == 8) {
      asm volatile("ld.global.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
                   : "=r"(w[0]), "=r"(w[1])
                   : "l"(from), "l"(policy));
    } else {
      asm volatile("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "l"(from), "l"(policy));
    }
    return words;
  }
#endif
  __builtin_assume(__isGlobal(from));
  return *static_cast<const Words<kBytes>*>(from);
}

template <int kBytes>
SINGE_FN void store_global(void* to, Words<kBytes> words) {
  __builtin_assume(__isGlobal(to));
  *static_cast<Words<kBytes>*>(to) = words;
}

extern __shared__ __align__(128) u8 shared_bytes[];

template <int kBytes>
SINGE_FN Words<kBytes> load_shared(u32 offset) {
  return *reinterpret_cast<const Words<kBytes>*>(shared_bytes + offset);
}

template <int kBytes>
SINGE_FN void store_shared(u32 offset, Words<kBytes> words) {
  *reinterpret_cast<Words<kBytes>*>(shared_bytes + offset) = words;
}

SINGE_FN u32 shared_address(u32 offset) {
  return u32(__cvta_generic_to_shared(shared_bytes)) + offset;
}

// Blocks of a cluster write to each other's shared memory, where a transaction barrier counts the
// bytes that arrive. That needs no fence, which would wait for the block's global accesses too.
// A barrier serves once, and only after the `sync_cluster` that follows `expect_bytes`.
SINGE_FN void expect_bytes(u32 barrier, u32 bytes) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1;"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
      "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

SINGE_FN void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

SINGE_FN void store_in_block(u32 block, u32 offset, u64 word, u32 barrier) {
  const auto remote = [&](u32 own) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(own)), "r"(block));
    return address;
  };
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                   remote(offset)),
               "l"(word), "r"(remote(barrier))
               : "memory");
}

SINGE_FN void wait_for_bytes(u32 barrier) {
  for (u32 arrived = 0; !arrived;) {
    asm volatile(
        "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;"
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(arrived)
        : "r"(shared_address(barrier))
        : "memory");
  }
}

// Starts copying an aligned 16 bytes to shared memory, past the registers. With `kAhead`, L2
// fetches the 256 bytes around them.
template <bool kAhead>
SINGE_FN void stage_async(u32 offset, const void* from) {
#if __CUDA_ARCH__ >= 800
  const u32 to = shared_address(offset);
  if constexpr (kAhead) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from));
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
  }
#else
  store_shared(offset, load_global<16>(from));
#endif
}

SINGE_FN void wait_for_staging() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Makes the compiler read a table among the kernel's parameters through L1, and not through the
// constant cache.
template <class T>
SINGE_FN const T* through_l1(const T* parameter) {
  asm("" : "+l"(parameter));
  return parameter;
}

// Keeps the computing of an offset out of the condition that its load is under. In there, each load
// would fetch the strides from the constant cache again.
SINGE_FN u32 computed_here(u32 offset) {
  asm volatile("" : "+r"(offset));
  return offset;
}
SINGE_FN u64 computed_here(u64 offset) { return offset; }  // for want of registers

template <class T>
SINGE_FN const T* computed_here(const T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

SINGE_FN u64 atomic_load(const u64* word) { return *static_cast<const volatile u64*>(word); }
SINGE_FN void atomic_replace(u64* word, u64 expected, u64 value) {
  atomicCAS(word, expected, value);
}

// Publishes what the block wrote before it, and sees what earlier incrementers published.
SINGE_FN u64 atomic_increment(u64* word) {
  u64 before;
  asm volatile("atom.acq_rel.gpu.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(word) : "memory");
  return before;
}

SINGE_FN u32 count_bits(u32 word) { return __popc(word); }
SINGE_FN u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
SINGE_FN u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }

// Bits [shift, shift + 32) of the pair, with `shift` taken modulo 32.
SINGE_FN u32 funnel_shift(u32 low, u32 high, u32 shift) {
  return __funnelshift_r(low, high, shift);
}

SINGE_FN f32 half_to_float(u16 bits) {
  f32 value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

SINGE_FN u16 float_to_half(f32 value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

SINGE_FN u16 float_to_bfloat(f32 value) {
#if __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Two conversions in one instruction, the first in the low bits.
SINGE_FN u32 floats_to_halves(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
#else
  return float_to_half(low) | u32(float_to_half(high)) << 16;
#endif
}

SINGE_FN u32 floats_to_bfloats(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
#else
  return float_to_bfloat(low) | u32(float_to_bfloat(high)) << 16;
#endif
}

constexpr bool kRoundsToFloat8 = __CUDA_ARCH__ >= 890;

// To e4m3fn or e5m2, with larger magnitudes as the largest finite one.
template <int kMantissaBits>
SINGE_FN u32 float_to_float8(f32 value) {
  u16 pair;
  if constexpr (kMantissaBits == 3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(value), "f"(0.f));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(value), "f"(0.f));
  }
  return pair;
}

constexpr bool kHasTensorCores = __CUDA_ARCH__ >= 800;  // with the shape below, for both halves

// See mma.cuh.
template <bool kBfloat>
SINGE_FN void mma_16x8x16(f32 (&sums)[4], Words<8> upper, Words<8> lower, Words<8> column) {
#define SINGE_MMA(type)                                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
      ".f32 "                                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
      : "r"(upper.word[0]), "r"(lower.word[0]), "r"(upper.word[1]), "r"(lower.word[1]), \
        "r"(column.word[0]), "r"(column.word[1]))
  if constexpr (kBfloat) {
    SINGE_MMA("bf16");
  } else {
    SINGE_MMA("f16");
  }
#undef SINGE_MMA
}

// The larger of the two, or NaN if either is.
SINGE_FN f32 max_or_nan(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// One instruction each, good to about 2 ulps. Subnormal arguments and results become zero.
#define SINGE_ROUGH(name, instruction)                    \
  SINGE_FN f32 rough_##name(f32 x) {                      \
    asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
    return x;                                             \
  }
SINGE_ROUGH(exp2, "ex2")
SINGE_ROUGH(log2, "lg2")
SINGE_ROUGH(reciprocal, "rcp")
SINGE_ROUGH(sqrt, "sqrt")
#undef SINGE_ROUGH

SINGE_FN u32 max_in_warp(u32 word) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, word);
#else
  for (u32 mask = 1; mask < kWarpSize; mask *= 2) word = max(word, shuffle_xor(word, mask));
  return word;
#endif
}

SINGE_FN u32 sum_in_warp(u32 word) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0u, word);
#else
  for (u32 mask = 1; mask < kWarpSize; mask *= 2) word += shuffle_xor(word, mask);
  return word;
#endif
}

// Atomically, and returns the count before.
SINGE_FN u32 increment_shared(u32 offset) {
  return atomicAdd(reinterpret_cast<u32*>(shared_bytes + offset), 1u);
}

SINGE_FN u32 lowest_set_bit(u32 word) { return __ffs(word) - 1; }

}  // namespace singe
