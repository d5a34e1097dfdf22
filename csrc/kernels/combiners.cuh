// What a reduction does with values. A combiner has
//
//   State                              what it keeps of the values so far
//   neutral()                          a value that changes nothing, for lanes past the end
//   start()                            the state of no values
//   absorb(state, values, places)      a thread's batch of values added to a state
//   merge(a, b)                        two states as one
//   finish(state)                      the result
//
// and one run-time `parameter`, which most ignore.
#pragma once

#include "math.cuh"

namespace singe {

// The positions of a batch of values, which comes in `kPacks` evenly spaced runs.
template <int kPacks>
struct Places {
  Index first[kPacks];
  Index step;
  u32 counts[kPacks] = {};  // of the values in each that exist; the rest are neutral
};

template <class T>
SINGE_FN T highest() {
  if constexpr (kFloating<T>) {
    return T(bit_cast<f32>(0x7f800000u));
  } else {
    return T(~0ull >> (64 - 8 * sizeof(T) + kSigned<T>));
  }
}

template <class T>
SINGE_FN T lowest() {
  if constexpr (kFloating<T>) {
    return -highest<T>();
  } else {
    return kSigned<T> ? T(-i64(highest<T>()) - 1) : T(0);
  }
}

// Combines in a balanced tree, which rounds less than a chain and has no long dependency.
template <class Rule, int kFirst, int kCount, class T, int kSize>
SINGE_FN T combine_tree(const Lanes<T, kSize>& values) {
  if constexpr (kCount == 1) {
    return values[kFirst];
  } else {
    return Rule::combine(combine_tree<Rule, kFirst, kCount / 2>(values),
                         combine_tree<Rule, kFirst + kCount / 2, kCount - kCount / 2>(values));
  }
}

// A combiner whose state is just a value.
template <class T, class Rule>
struct Plain {
  using Value = T;
  using State = T;

  f64 parameter;

  SINGE_FN T start() const { return Rule::neutral(); }
  SINGE_FN T merge(T a, T b) const { return Rule::combine(a, b); }
  SINGE_FN T finish(T state) const { return state; }

  template <int kSize, int kPacks>
  SINGE_FN T absorb(T state, const Lanes<T, kSize>& values, const Places<kPacks>&) const {
    return Rule::combine(state, combine_tree<Rule, 0, kSize>(values));
  }
};

template <class T>
struct Sum : Plain<T, Sum<T>> {
  static SINGE_FN T neutral() { return T{}; }
  static SINGE_FN T combine(T a, T b) { return op::add(a, b); }
};

template <class T>
struct Mean : Sum<T> {
  SINGE_FN T finish(T sum) const { return sum / T(this->parameter); }
};

template <class T>
struct Product : Plain<T, Product<T>> {
  static SINGE_FN T neutral() { return T(1); }
  static SINGE_FN T combine(T a, T b) { return op::mul(a, b); }
};

template <class T>
struct Max : Plain<T, Max<T>> {
  static SINGE_FN T neutral() { return lowest<T>(); }
  static SINGE_FN T combine(T a, T b) { return op::maximum(a, b); }
};

template <class T>
struct Min : Plain<T, Min<T>> {
  static SINGE_FN T neutral() { return highest<T>(); }
  static SINGE_FN T combine(T a, T b) { return op::minimum(a, b); }
};

// Of zeros and ones.
template <class T>
struct Any : Plain<T, Any<T>> {
  static SINGE_FN T neutral() { return 0; }
  static SINGE_FN T combine(T a, T b) { return a | b; }
};

template <class T>
struct All : Plain<T, All<T>> {
  static SINGE_FN T neutral() { return 1; }
  static SINGE_FN T combine(T a, T b) { return a & b; }
};

// The first position of the extreme value, or of NaN, in whatever order the values come.
template <class T, class Extreme>
struct Arg {
  using Value = T;
  struct State {
    T value;
    Index position;
  };

  f64 parameter;

  static SINGE_FN T neutral() { return Extreme::neutral(); }
  // If nothing beats the neutral value then every value equals it, and position 0 is right.
  SINGE_FN State start() const { return {neutral(), 0}; }
  SINGE_FN i64 finish(State state) const { return state.position; }

  SINGE_FN State merge(State a, State b) const {
    const T best = Extreme::combine(a.value, b.value);
    return {best, smaller(position_if(a.value, best, a.position),
                          position_if(b.value, best, b.position))};
  }

  // Finding the best first leaves one comparison and one select for each value.
  template <int kSize, int kPacks>
  SINGE_FN State absorb(State state, Lanes<T, kSize> values, const Places<kPacks>& places) const {
    constexpr int kWidth = kSize / kPacks;
    const T best = Extreme::combine(state.value, combine_tree<Extreme, 0, kSize>(values));
    Index position = position_if(state.value, best, state.position);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      u32 hit = kWidth;
#pragma unroll
      for (int k = kWidth - 1; k >= 0; --k) {
        if (matches(values[p * kWidth + k], best)) hit = k;
      }
      if (hit < kWidth) position = smaller(position, places.first[p] + hit * places.step);
    }
    return {best, position};
  }

 private:
  static SINGE_FN bool matches(T value, T best) { return value == best || op::isnan(value); }

  static SINGE_FN Index position_if(T value, T best, Index position) {
    return matches(value, best) ? position : ~Index(0);
  }
};

template <class T>
using ArgMax = Arg<T, Max<T>>;
template <class T>
using ArgMin = Arg<T, Min<T>>;

}  // namespace singe
