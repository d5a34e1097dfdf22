// What lies between a decoding step's projections and its attention. A warp takes one head: it
// norms and turns a query or a key, and writes a key or a value to its cache.
#pragma once

#include "divider.cuh"
#include "heads.cuh"
#include "math.cuh"

namespace singe {

// A lane has `kPairs` channels and their partners. `Program` turns one channel. The tables have an
// entry for each of the first `turned` pairs, and the others pass through.
template <class Program, class T, class Angle, class Length, int kPairs>
struct RopeAppend {
  enum { kQuery, kKey, kValue };

  Heads<const T> inputs[3];
  Heads<T> outputs[3];
  Heads<const T> norm_weights[2];  // null without a norm
  Heads<const Angle> cos, sin;
  Heads<const Length> lengths;
  f32 eps[2], weight_offsets[2];
  Divider<u32> heads;  // of all three
  u32 query_heads, key_heads, batch_size, half, turned, capacity, interleaved;

  SINGE_FN void run() const {
    u32 batch = (block_index() * kThreads + thread_index()) / kWarpSize;
    u32 head = heads.take(batch);
    const int kind = (head >= query_heads) + (head >= query_heads + key_heads);
    head -= kind == kQuery ? 0 : kind == kKey ? query_heads : query_heads + key_heads;
    const bool is_normed = kind != kValue && norm_weights[kind].data;
    release_next_kernel();
    wait_for_previous_kernel();
    if (batch >= batch_size) return;

    const i64 position = kind == kQuery ? 0 : i64(load(lengths.at(0, 0, 0, batch))) - 1;
    f32 x[2 * kPairs] = {}, weights[2 * kPairs] = {}, cosines[kPairs] = {}, sines[kPairs] = {};
#pragma unroll
    for (int c = 0; c < 2 * kPairs; ++c) {
      if (!exists(c)) continue;
      x[c] = convert<f32>(load(inputs[kind].at(channel_of(c), 0, head, batch)));
      if (c % 2 == 0 && turns(c)) {
        cosines[c / 2] = convert<f32>(load(cos.at(pair_of(c), 0, 0, batch)));
        sines[c / 2] = convert<f32>(load(sin.at(pair_of(c), 0, 0, batch)));
      }
      if (is_normed) weights[c] = convert<f32>(load(norm_weights[kind].at(channel_of(c), 0, 0, 0)));
    }
    if (u64(position) >= capacity)
      return fail_assertion("singe::rope_append: 0 < length <= the cache's length");

    if (is_normed) {
      f32 squares = 0;
#pragma unroll
      for (const f32 value : x) squares = ::fma(value, value, squares);
#pragma unroll
      for (u32 mask = 1; mask < kWarpSize; mask *= 2) squares += exchange(squares, mask);
      const f32 factor = ::rsqrt(squares / f32(2 * half) + eps[kind]);
#pragma unroll
      for (int c = 0; c < 2 * kPairs; ++c) x[c] *= factor * (weights[c] + weight_offsets[kind]);
    }
#pragma unroll
    for (int c = 0; c < 2 * kPairs; ++c) {
      f32 y = x[c];
      if (kind != kValue && turns(c))
        Program::run(x[c], cosines[c / 2], x[c ^ 1], c % 2 ? sines[c / 2] : -sines[c / 2], y);
      if (exists(c)) store(outputs[kind].at(channel_of(c), position, head, batch), convert<T>(y));
    }
  }

 private:
  static SINGE_FN u32 pair_of(int c) { return c / 2 * kWarpSize + thread_index() % kWarpSize; }
  SINGE_FN bool exists(int c) const { return pair_of(c) < half; }
  SINGE_FN bool turns(int c) const { return pair_of(c) < turned; }
  SINGE_FN u32 channel_of(int c) const {
    return turns(c) && !interleaved ? pair_of(c) + c % 2 * turned : 2 * pair_of(c) + c % 2;
  }
};

}  // namespace singe
