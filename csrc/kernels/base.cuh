// The vocabulary of every kernel. NVRTC compiles them without any system header.
#pragma once

namespace singe {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

struct u128 {
  u64 low, high;
};

// Counts and offsets of elements: 32 bits wherever the planner finds that they fit.
using Index = SINGE_INDEX;

constexpr u32 kWarpSize = 32;
constexpr u32 kThreads = SINGE_THREADS;
constexpr u32 kClusterBlocks = SINGE_CLUSTER_BLOCKS;

template <class...>
struct List {};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class T>
constexpr bool kFloating = kSame<T, f32> || kSame<T, f64>;

template <class T>
constexpr bool kSigned = T(-1) < T(0);

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Choose = typename Choice<kFirst, A, B>::Type;

// Hints to L2 about a load.
enum class Caching {
  kPlain,
  kWholeLine,  // fetch all 128 bytes around it, which a neighbour is about to want
  kKeep,       // evict it last
  kOnce,       // keep it out of L1
  kConstant,   // the same, and no kernel in flight writes it, so it may be read before they end
};

// The bits of one memory access, aligned so that it compiles to one instruction.
template <int kBytes>
struct alignas(kBytes) Words {
  using Word = Choose<kBytes == 1, u8, Choose<kBytes == 2, u16, u32>>;
  static constexpr int kCount = kBytes / sizeof(Word);
  Word word[kCount];
};

}  // namespace singe
