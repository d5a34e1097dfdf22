// Combiners of the squared deviations from the mean, in one pass.
//
// The state holds sums of deviations from a centre, which moves to the mean so far after each
// batch. The first sum keeps what the centre's rounding lost, so an offset costs no precision.
#pragma once

#include "rescaled.cuh"

namespace singe {

template <class T>
struct SquaredDeviations {
  using Value = T;
  struct State {
    T count, centre, sum, squares;
  };

  f64 parameter;

  static SINGE_FN T neutral() { return 0; }
  SINGE_FN State start() const { return {}; }

  SINGE_FN State merge(State a, State b) const {
    const T count = a.count + b.count;
    const T centre =
        a.count == 0 ? b.centre : ::fma(b.centre - a.centre, b.count * share_of(count), a.centre);
    a = moved(a, centre), b = moved(b, centre);
    return {count, centre, a.sum + b.sum, a.squares + b.squares};
  }

  template <int kSize, int kPacks>
  SINGE_FN State absorb(State state, Lanes<T, kSize> values, const Places<kPacks>& places) const {
    u32 count = 0;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) count += places.counts[p];
    if (state.count == 0) state.centre = rough_mean(values, places, count);
    values = deviations(values, places, state.centre);
    T squares = 0;
#pragma unroll
    for (int k = 0; k < kSize; ++k) squares = ::fma(values[k], values[k], squares);
    state.count += T(count);
    state.sum += combine_tree<Sum<T>, 0, kSize>(values);
    state.squares += squares;
    return moved(state, ::fma(state.sum, share_of(state.count), state.centre));
  }

  // A value that is not finite leaves NaN in `sum`.
  SINGE_FN T finish(State state) const {
    const T excess = state.sum * (state.sum / ::fmax(state.count, T(1)));
    return op::isnan(excess) ? excess : op::maximum(less(state.squares, excess), T(0));
  }

 private:
  // Any centre near the mean will do, so this need not be exact.
  static SINGE_FN T share_of(T count) { return rough_reciprocal(::fmax(f32(count), 1.f)); }

  template <int kSize, int kPacks>
  static SINGE_FN Lanes<T, kSize> deviations(Lanes<T, kSize> values, const Places<kPacks>& places,
                                             T centre) {
    constexpr u32 kWidth = kSize / kPacks;
#pragma unroll
    for (u32 k = 0; k < kSize; ++k)
      values.lane[k] = k % kWidth < places.counts[k / kWidth] ? values[k] - centre : T(0);
    return values;
  }

  // The first centre. An outlier in its place would count once for each value, and might overflow.
  template <int kSize, int kPacks>
  static SINGE_FN T rough_mean(Lanes<T, kSize> values, const Places<kPacks>& places, u32 count) {
    T first = 0;  // In a striped walk, any pack may be empty.
#pragma unroll
    for (int p = kPacks - 1; p >= 0; --p) {
      if (places.counts[p] > 0) first = values[p * (kSize / kPacks)];
    }
    const T sum = combine_tree<Sum<T>, 0, kSize>(deviations(values, places, first));
    return ::fma(sum, share_of(T(count)), first);
  }

  // Squares that have overflowed stay infinite.
  static SINGE_FN T less(T squares, T excess) {
    return squares - ::fmin(excess, largest_finite<T>());
  }

  static SINGE_FN State moved(State state, T centre) {
    const T step = centre - state.centre, sum = ::fma(-state.count, step, state.sum);
    return {state.count, centre, sum, less(state.squares, step * (state.sum + sum))};
  }
};

template <class T>
struct Variance : SquaredDeviations<T> {
  SINGE_FN T finish(typename SquaredDeviations<T>::State state) const {
    return SquaredDeviations<T>::finish(state) / T(this->parameter);
  }
};

}  // namespace singe
