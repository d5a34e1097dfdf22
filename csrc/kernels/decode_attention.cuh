// Attention of a few queries over a cache, which is read once for all the heads that share it.
//
// A block takes up to 8 queries of one key head, and a share of the keys that it works out from the
// lengths in device memory, so that one launch suits every length. Each warp keeps a running
// softmax of its own keys. The warps merge theirs in shared memory, and the last block to finish
// merges those of the blocks, both in a fixed order.
#pragma once

#include "divider.cuh"
#include "heads.cuh"
#include "mma.cuh"
#include "rendezvous.cuh"
#include "rescaled.cuh"

namespace singe {

// Weighted sums of a few channels of some values. The weights are relative to the peak score's.
template <class Real>
struct alignas(16) Attended {
  using Softmax = Exponentials<Real>;
  static constexpr int kWidth = 4;

  Lanes<Real, kWidth> sums;
  Real peak, total;

  static SINGE_FN Attended nothing() { return {{}, lowest<Real>(), 0}; }

  template <int kCount>
  static SINGE_FN Attended merged(const Attended (&parts)[kCount]) {
    Attended all = nothing();
#pragma unroll
    for (const Attended& part : parts) all.peak = ::fmax(all.peak, part.peak);
#pragma unroll
    for (const Attended& part : parts) {
      const Real share = Softmax::term(part.peak, Softmax::anchor(all.peak), 0);
      all.total = ::fma(share, part.total, all.total);
#pragma unroll
      for (int c = 0; c < kWidth; ++c) all.sums.lane[c] = ::fma(share, part.sums[c], all.sums[c]);
    }
    return all;
  }
};

// `Score` makes a score of a dot product. Heads are padded to `kChannels`, and a block has at most
// `kQueries`.
template <class Score, class T, class Mask, class Length, class Sink, int kChannels, int kQueries,
          bool kAligned>
struct DecodeAttention {
  using Real = Computed<T>;
  using Softmax = Exponentials<Real>;
  using Part = Attended<Real>;

  static constexpr u32 kWarps = kThreads / kWarpSize;
  static constexpr int kKeysOfWarp = 16, kKeysOfRound = kWarps * kKeysOfWarp;
  static constexpr u32 kPartsOfQuery = kChannels / Part::kWidth, kParts = kQueries * kPartsOfQuery;
  // A quad reads a key, and the lanes of eight quads a value.
  static constexpr int kKeyFragments = kChannels / 32, kValueFragments = kChannels / 64;

  Heads<const T> q, k, v;
  Heads<T> out;
  Heads<const Mask> mask;  // with keys for channels; this and the next two may be null
  Heads<const Length> lengths;
  Heads<const Sink> sinks;
  f64 scale, softcap;
  Rendezvous rendezvous;
  Divider<u32> query_tiles, splits, key_heads, tokens;
  u32 groups;  // of blocks that share queries
  u32 heads_per_key_head;
  i32 capacity, channels, window;

  struct Block {
    u32 tile, split, head, batch;
    i32 length, begin, end;  // of the keys
    u32 active_splits;
  };

  struct Query {
    u32 token, head;
    bool exists;
  };

  struct Keys {
    Fragment<T> halves[2][kKeyFragments];
    Mask masks[4];
  };

  struct Values {
    Fragment<T> of_scores[4][kValueFragments];
  };

  // Each quad has the softmax of one query, and each lane some channels of two queries' sums.
  struct Running {
    Real peak = lowest<Real>(), total = 0;
    Real sums[kValueFragments][4][4] = {};
  };

  SINGE_FN void run() const {
    Block block = find_block();
    release_next_kernel();
    prefetch(block);
    wait_for_previous_kernel();
    const i64 length = lengths.data ? load(lengths.at(0, 0, 0, block.batch)) : capacity;
    const Query query = query_of(block, quad_index());
    Fragment<T> queries[kKeyFragments];
#pragma unroll
    for (int f = 0; f < kKeyFragments; ++f)
      queries[f] =
          read(q, 4 * f + lane_in_quad(), query.token, query.head, block.batch, query.exists);
    if (u64(length) > u64(capacity))
      return fail_assertion("singe::decode_attention: 0 <= length <= the cache's length");
    share_out_keys(block, length);
    if (block.split >= block.active_splits) return;

    const u32 group =
        (block.batch * key_heads.divisor + block.head) * query_tiles.divisor + block.tile;
    const u64 peeked = block.active_splits > 1 ? rendezvous.peek(group) : 0;
    share(attend(block, query, queries));
    sync_block();

    // The blocks' parts follow the counters, as [group][split][part].
    Part* parts = reinterpret_cast<Part*>(rendezvous.workspace + (groups + 3) / 4 * 4) +
                  Index(group) * splits.divisor * kParts;
#pragma unroll 1
    for (u32 index = thread_index(); index < kParts; index += kThreads) {
      const Part part = merge_warps(index);
      block.active_splits > 1 ? store_part(parts + block.split * kParts + index, part)
                              : finish(block, index, part);
    }
    if (block.active_splits == 1 || !rendezvous.arrive(group, peeked, block.active_splits)) return;
#pragma unroll 1
    for (u32 index = thread_index(); index < kParts; index += kThreads)
      finish(block, index, merge_blocks(parts + index, block.active_splits));
  }

 private:
  SINGE_FN Block find_block() const {
    u32 rest = block_index();
    const u32 tile = query_tiles.take(rest), split = splits.take(rest), head = key_heads.take(rest);
    return {tile, split, head, rest};
  }

  SINGE_FN void share_out_keys(Block& block, i32 length) const {
    const i32 first = larger(length - i32(tokens.divisor) + 1 - window, 0);
    const u32 count = larger(length - first, 1);
    const u32 wanted = smaller((count + kKeysOfRound - 1) / kKeysOfRound, splits.divisor);
    const u32 each = ((count + wanted - 1) / wanted + 15) / 16 * 16;
    block.length = length;
    block.begin = first + block.split * each;
    block.end = smaller<i32>(block.begin + each, length);
    block.active_splits = (count + each - 1) / each;
  }

  SINGE_FN Query query_of(const Block& block, u32 index) const {
    u32 head = block.tile * 8 + index;
    const u32 token = tokens.take(head);
    return {token, block.head * heads_per_key_head + head, head < heads_per_key_head};
  }

  // The length may still change, but a wrong guess costs nothing.
  SINGE_FN void prefetch(Block block) const {
    const i64 guess = lengths.data ? peek(lengths.at(0, 0, 0, block.batch)) : capacity;
    share_out_keys(block, smaller<u64>(guess, capacity));
    const i32 key = block.begin + thread_index();
    const i64 masked = block.begin + thread_index() * (64 / sizeof(Mask));
    if (mask.data && masked < block.end) {
      const Query query = query_of(block, 0);
      prefetch_to_l2(mask.at(masked, query.token, query.head, block.batch));
    }
    if (!kAligned || key >= smaller<i32>(block.end, block.begin + kKeysOfRound)) return;
#pragma unroll
    for (i32 channel = 0; channel < kChannels; channel += 64 / sizeof(T)) {
      if (channel >= channels) break;
      prefetch_to_l2(k.at(channel, key, block.head, block.batch));
      prefetch_to_l2(v.at(channel, key, block.head, block.batch));
    }
  }

  SINGE_FN Fragment<T> read(const Heads<const T>& tensor, i32 fragment, u32 token, u32 head,
                            u32 batch, bool exists) const {
    const i32 channel = fragment * kFragmentWidth;
    const T* from = kAligned ? tensor.at(0, token, head, batch) + channel
                             : tensor.at(channel, token, head, batch);
    return load_fragment<kAligned, Caching::kOnce>(from, tensor.strides[0],
                                                   exists ? channels - channel : 0);
  }

  // The key of each of a lane's four scores among 16, as the tensor cores deal them out.
  static SINGE_FN i32 key_of_score(int score) {
    return score / 2 * 8 + 2 * lane_in_quad() + score % 2;
  }

  SINGE_FN Keys read_keys(const Block& block, const Query& query, i32 first) const {
    Keys keys = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i32 key = first + 8 * half + quad_index();
#pragma unroll
      for (int f = 0; f < kKeyFragments; ++f)
        keys.halves[half][f] =
            read(k, 4 * f + lane_in_quad(), key, block.head, block.batch, key < block.end);
    }
#pragma unroll
    for (int s = 0; s < 4; ++s) {
      const i32 key = first + key_of_score(s);
      if (mask.data && query.exists && key < block.end)
        keys.masks[s] = load(mask.at(key, query.token, query.head, block.batch));
    }
    return keys;
  }

  SINGE_FN Values read_values(const Block& block, i32 first) const {
    Values values;
#pragma unroll
    for (int s = 0; s < 4; ++s) {
      const i32 key = first + key_of_score(s);
#pragma unroll
      for (int f = 0; f < kValueFragments; ++f)
        values.of_scores[s][f] =
            read(v, 8 * f + quad_index(), key, block.head, block.batch, key < block.end);
    }
    return values;
  }

  // The next keys are read as soon as these are used, and then the next values, so that some load
  // is always in flight.
  SINGE_FN Running attend(const Block& block, const Query& query,
                          const Fragment<T> (&queries)[kKeyFragments]) const {
    Running running;
    i32 first = block.begin + thread_index() / kWarpSize * kKeysOfWarp;
    Keys keys = read_keys(block, query, first);
    Values values = read_values(block, first);
#pragma unroll 1
    for (; first < block.end; first += kKeysOfRound) {
      const Lanes<Real, 4> scores = score(block, query, queries, keys, first);
      keys = read_keys(block, query, first + kKeysOfRound);
      absorb(scores, values, running);
      values = read_values(block, first + kKeysOfRound);
    }
    return running;
  }

  SINGE_FN Lanes<Real, 4> score(const Block& block, const Query& query,
                                const Fragment<T> (&queries)[kKeyFragments], const Keys& keys,
                                i32 first) const {
    Lanes<Real, 4> scores;
    const i32 position = block.length - tokens.divisor + query.token;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Real dots[4] = {};
#pragma unroll
      for (int step = 0; step < 2 * kKeyFragments; ++step)
        multiply_add<8>(dots, half_of(queries[step / 2], step % 2), {},
                        half_of(keys.halves[half][step / 2], step % 2));
#pragma unroll
      for (int s = 2 * half; s < 2 * half + 2; ++s) {
        const i32 key = first + key_of_score(s);
        Score::run(dots[s % 2], scale, softcap, keys.masks[s], scores.lane[s]);
        // As unsigned, the distance of a later key is larger than any window.
        if (key >= block.end || u32(position - key) >= u32(window)) scores.lane[s] = lowest<Real>();
      }
    }
    return scores;
  }

  static SINGE_FN void absorb(Lanes<Real, 4> scores, const Values& values, Running& running) {
    Real peak = op::maximum(running.peak, combine_tree<Max<Real>, 0, 4>(scores));
    peak = op::maximum(peak, exchange(peak, 1));
    peak = op::maximum(peak, exchange(peak, 2));
    const Real anchor = Softmax::anchor(peak), decay = Softmax::term(running.peak, anchor, 0);
    Lanes<T, 4> weights;
#pragma unroll
    for (int s = 0; s < 4; ++s) {
      scores.lane[s] = Softmax::term(scores[s], anchor, 0);
      weights.lane[s] = convert<T>(scores[s]);
    }
    running.peak = peak;
    running.total = ::fma(running.total, decay, combine_tree<Sum<Real>, 0, 4>(scores));

    const Real decays[2] = {from_lane(decay, 2 * lane_in_quad() * kQuadSize),
                            from_lane(decay, (2 * lane_in_quad() + 1) * kQuadSize)};
    // The values are A, transposed, so that the few queries are the narrow side of the product.
#pragma unroll
    for (int f = 0; f < kValueFragments; ++f) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        Real(&sums)[4] = running.sums[f][pair];
        Lanes<T, 4> even, odd;
#pragma unroll
        for (int s = 0; s < 4; ++s) {
          sums[s] *= decays[s % 2];
          even.lane[s] = values.of_scores[s][f][2 * pair];
          odd.lane[s] = values.of_scores[s][f][2 * pair + 1];
        }
        multiply_add<kQueries>(sums, Pack<T, 4>::of(even), Pack<T, 4>::of(odd),
                               Pack<T, 4>::of(weights));
      }
    }
  }

  // A query's cells hold its channels, and then its peak and total. The padding spreads the banks.
  static SINGE_FN u32 cell(u32 warp, u32 query, u32 channel) {
    return ((warp * kQueries + query) * (kChannels + 4) + channel) * sizeof(Real);
  }

  static SINGE_FN void share(const Running& running) {
    const u32 warp = thread_index() / kWarpSize;
    Real total = running.total + exchange(running.total, 1);
    total += exchange(total, 2);
    if (quad_index() < kQueries && lane_in_quad() < 2)
      write_shared(cell(warp, quad_index(), kChannels + lane_in_quad()),
                   lane_in_quad() ? total : running.peak);
#pragma unroll
    for (int f = 0; f < kValueFragments; ++f) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
#pragma unroll
        for (u32 c = 0; c < 2; ++c) {
          const u32 query = 2 * lane_in_quad() + c, channel = 64 * f + 8 * quad_index() + 2 * pair;
          const Lanes<Real, 2> sums = {running.sums[f][pair][c], running.sums[f][pair][2 + c]};
          if (query < kQueries) write_shared(cell(warp, query, channel), sums);
        }
      }
    }
  }

  static SINGE_FN Part merge_warps(u32 index) {
    const u32 query = index / kPartsOfQuery, channel = index % kPartsOfQuery * Part::kWidth;
    Part parts[kWarps];
#pragma unroll
    for (u32 warp = 0; warp < kWarps; ++warp) {
      const auto softmax = read_shared<Lanes<Real, 2>>(cell(warp, query, kChannels));
      parts[warp] = {read_shared<decltype(Part::sums)>(cell(warp, query, channel)), softmax[0],
                     softmax[1]};
    }
    return Part::merged(parts);
  }

  using PartWords = Lanes<Words<16>, sizeof(Part) / 16>;

  static SINGE_FN void store_part(Part* to, const Part& part) {
#pragma unroll
    for (u32 p = 0; p < sizeof(Part) / 16; ++p)
      store_global(reinterpret_cast<Words<16>*>(to) + p, bit_cast<PartWords>(part)[p]);
  }

  static SINGE_FN Part load_part(const Part* from) {
    PartWords words;
#pragma unroll
    for (u32 p = 0; p < sizeof(Part) / 16; ++p)
      words.lane[p] = load_global<16>(reinterpret_cast<const Words<16>*>(from) + p);
    return bit_cast<Part>(words);
  }

  static SINGE_FN Part merge_blocks(const Part* of_blocks, u32 count) {
    constexpr u32 kInFlight = 16;
    Part parts[1 + kInFlight] = {Part::nothing()};
#pragma unroll 1
    for (u32 first = 0; first < count; first += kInFlight) {
#pragma unroll
      for (u32 s = 0; s < kInFlight; ++s)
        parts[1 + s] =
            first + s < count ? load_part(of_blocks + (first + s) * kParts) : Part::nothing();
      parts[0] = Part::merged(parts);
    }
    return parts[0];
  }

  SINGE_FN void finish(const Block& block, u32 index, Part part) const {
    const Query query = query_of(block, index / kPartsOfQuery);
    if (!query.exists) return;
    if (sinks.data)
      part = Part::merged({part, {{}, convert<Real>(load(sinks.at(0, 0, query.head, 0))), 1}});
    const Real factor = part.total == 0 ? 0 : 1 / part.total;
#pragma unroll
    for (int c = 0; c < Part::kWidth; ++c) {
      const i32 channel = index % kPartsOfQuery * Part::kWidth + c;
      if (channel < channels)
        store(out.at(channel, query.token, query.head, block.batch),
              convert<T>(part.sums[c] * factor));
    }
  }
};

}  // namespace singe
