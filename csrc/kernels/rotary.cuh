// Rotary embedding of queries and keys. A thread owns a few channels of one token, with their
// partners, and turns them in several heads while their cosines and sines stay in registers.
#pragma once

#include "convert.cuh"
#include "divider.cuh"
#include "heads.cuh"

namespace singe {

// With `kTransposed` it turns the other way and swaps the sines, which is the gradient. With
// `kHalfWidth` the tables have one entry for both channels of a pair.
template <class Program, class X, class Angle, class Y, bool kInterleaved, bool kTransposed,
          bool kHalfWidth, int kWidth, int kHeads>
struct Rotary {
  Heads<const X> inputs[2];  // q and k
  Heads<Y> outputs[2];
  Heads<const Angle> cos, sin;
  Divider<Index> slots;         // of a head: first those that turn, then those that pass through
  Divider<Index> inner, outer;  // tokens and groups of heads, in the outputs' memory order
  Index items, turning_slots, half, query_heads, heads, heads_are_inner;

  // Two packs, which hold each other's partners or else their own.
  template <class T>
  struct Pair {
    Pack<T, kWidth> packs[2];
    SINGE_FN T operator[](int k) const { return packs[k / kWidth][k % kWidth]; }
  };

  SINGE_FN void run() const {
    Index batch = Index(block_index()) * kThreads + thread_index();
    if (batch >= items) return;
    const Index slot = slots.take(batch), fast = inner.take(batch), slow = outer.take(batch);
    const Index token = heads_are_inner ? slow : fast;
    const Index first_head = (heads_are_inner ? fast : slow) * kHeads;
    const bool turns = slot < turning_slots;
    constexpr bool kAdjacent = kInterleaved && (kWidth == 1 || kHalfWidth);
    const Index channel = turns ? slot * kWidth * (kAdjacent ? 2 : 1) : slot * kWidth + half;
    const Index gap = kAdjacent ? kWidth : half;

    const auto read = [&](const auto& tensor, Index head, auto& pair) {
      pair.packs[0].words =
          load_global<sizeof pair.packs[0]>(tensor.at(channel, token, head, batch));
      if (!turns) return;
      pair.packs[1].words =
          load_global<sizeof pair.packs[1]>(tensor.at(channel + gap, token, head, batch));
    };
    const auto read_table = [&](const Heads<const Angle>& table, Pair<Angle>& pair) {
      if constexpr (kHalfWidth) {
        pair.packs[0].words =
            load_global<sizeof pair.packs[0]>(table.at(slot * kWidth, token, 0, batch));
      } else {
        read(table, 0, pair);
      }
    };
    Pair<X> x[kHeads] = {};
    Pair<Angle> cosines = {}, sines = {};
    wait_for_previous_kernel();
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const Index head = first_head + h;
      const bool is_key = head >= query_heads;
      if (head < heads) read(inputs[is_key], is_key ? head - query_heads : head, x[h]);
    }
    if (turns) read_table(cos, cosines), read_table(sin, sines);

#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const Index head = first_head + h;
      if (head >= heads) return;
      const bool is_key = head >= query_heads;
      Y* to = outputs[is_key].at(channel, token, is_key ? head - query_heads : head, batch);
      Lanes<Y, kWidth> y[2];
      if (turns) {
        turn(x[h], cosines, sines, y);
        store_global(to + gap, Pack<Y, kWidth>::of(y[1]).words);
      } else {
#pragma unroll
        for (int k = 0; k < kWidth; ++k) y[0].lane[k] = convert<Y>(x[h][k]);
      }
      store_global(to, Pack<Y, kWidth>::of(y[0]).words);
    }
  }

 private:
  static SINGE_FN int entry_of(int k) {
    return !kHalfWidth ? k : kInterleaved ? k / 2 : k % kWidth;
  }

  static SINGE_FN void turn(const Pair<X>& x, const Pair<Angle>& cosines, const Pair<Angle>& sines,
                            Lanes<Y, kWidth> (&y)[2]) {
    constexpr int kToPartner = kInterleaved ? 1 : kWidth;
#pragma unroll
    for (int k = 0; k < 2 * kWidth; ++k) {
      const int partner = k ^ kToPartner;
      const auto sine = convert<Computed<Angle>>(sines[entry_of(kTransposed ? partner : k)]);
      Program::run(x[k], cosines[entry_of(k)], x[partner],
                   (k < partner) != kTransposed ? -sine : sine, y[k / kWidth].lane[k % kWidth]);
    }
  }
};

}  // namespace singe
