// Several combiners as one, so that their reductions share a pass. `Second` may be a `Both` itself.
#pragma once

#include "combiners.cuh"

namespace singe {

template <class First, class Second>
struct Pair {
  First first;
  Second second;
};

// Calls `function` with the members of nested pairs, or with a value that is none.
template <class T, class Function>
SINGE_FN void unpack(T& value, Function function) {
  function(value);
}

template <class First, class Second, class Function>
SINGE_FN void unpack(Pair<First, Second>& pair, Function function) {
  unpack(pair.second, [&](auto&... rest) { function(pair.first, rest...); });
}

template <class First, class Second>
struct Both {
  using Value = Pair<typename First::Value, typename Second::Value>;
  using State = Pair<typename First::State, typename Second::State>;

  First first;
  Second second;

  static SINGE_FN Value neutral() { return {First::neutral(), Second::neutral()}; }
  SINGE_FN State start() const { return {first.start(), second.start()}; }

  SINGE_FN State merge(State a, State b) const {
    return {first.merge(a.first, b.first), second.merge(a.second, b.second)};
  }

  template <int kSize, int kPacks>
  SINGE_FN State absorb(State state, const Lanes<Value, kSize>& values,
                        const Places<kPacks>& places) const {
    Lanes<typename First::Value, kSize> firsts;
    Lanes<typename Second::Value, kSize> seconds;
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      firsts.lane[k] = values[k].first, seconds.lane[k] = values[k].second;
    }
    return {first.absorb(state.first, firsts, places),
            second.absorb(state.second, seconds, places)};
  }

  SINGE_FN auto finish(State state) const {
    const auto a = first.finish(state.first);
    const auto b = second.finish(state.second);
    return Pair<decltype(first.finish(state.first)), decltype(second.finish(state.second))>{a, b};
  }
};

}  // namespace singe
