// Draws a token from each row of logits: of those that pass the filters, the one with the highest
// ratio of probability to exponential noise.
//
// The blocks of a row read it once, and summarize each chunk of it. The last to finish goes on
// alone, with a summary in each thread, and reads again only the chunks that can matter.
//
// Top-p needs no threshold. A winner lies in the nucleus if the tokens that outrank it weigh less
// than p, and otherwise the nucleus is among those, which then compete again with the same noise.
// Each such round leaves a uniformly random share of the mass, so 1 + ln(1/p) rounds are expected.
#pragma once

#include "combiners.cuh"
#include "convert.cuh"
#include "divider.cuh"
#include "rendezvous.cuh"
#include "selection.cuh"

namespace singe {

// `Program` makes a score of a logit and the inverse of the temperature.
template <class Program, class X, int kWidth, bool kTopK>
struct Sample {
  const X* logits;
  const f32* noise;  // dense
  i64* drawn;
  f32 inverse_temperature;
  u32 top_k;
  f32 top_p, log_min_p;
  Rendezvous rendezvous;  // its workspace has a counter for each row, and then the summaries
  Index row_stride, token_stride, counters;
  Divider<u32> splits;
  u32 vocabulary, chunks, chunk_length;

  SINGE_FN void run() const {
    u32 row = block_index();
    const u32 split = splits.take(row);
    Summary* summaries =
        reinterpret_cast<Summary*>(rendezvous.workspace + counters) + u64(row) * chunks;
    wait_for_previous_kernel();
    const u64 peeked = rendezvous.peek(row);
    const u32 warps = splits.divisor * kWarpsOfBlock;
    for (u32 chunk = split * kWarpsOfBlock + warp(); chunk < chunks; chunk += warps) {
      const Summary summary = summarize(row, chunk);
      if (lane() == 0) store(summaries + chunk, summary);
    }
    if (!rendezvous.arrive(row, peeked, splits.divisor)) return;

    const u32 own = chunk_of(lane());
    Candidates candidates = {row, own < chunks ? load(summaries + own) : Summary{lowest<f32>()}};
    const u32 token = draw(candidates);
    if (thread_index() == 0) store(drawn + row, i64(token));
  }

 private:
  static constexpr int kBatch = 8;  // the tokens that a thread reads at once
  static constexpr f32 kLowestFinite = -0x1.fffffep127f;
  static constexpr f32 kFixedOne = 0x1p32f;  // sums across threads are in fixed point
  static constexpr u32 kGatheredCount = kSelectionBytes, kGathered = kGatheredCount + 8;

  struct Token {
    f32 score;
    u32 index;
  };

  // Tokens rank by score and then by index, as a stable sort has them. `||` would branch.
  struct Cutoff : Token {
    SINGE_FN bool admits(Token token) const {
      return (token.score > this->score) |
             ((token.score == this->score) & (token.index >= this->index));
    }
  };

  // Under top-k only `max` is filled in, since nearly all of the rest would be filtered out.
  struct Summary {
    f32 max;
    f32 mass, best_ratio;  // relative to `max`
    f32 best_score;        // of the token that has `best_ratio`
  };

  // A thread's part of the last block's work: a chunk, or once they are gathered a single token.
  struct Candidates {
    u32 row;
    Summary chunk;
    bool gathered;
    Token token;
    f32 token_noise;
  };

  struct Batch {
    Token tokens[kBatch];
    f32 noise[kBatch];
  };

  static SINGE_FN u32 warp() { return thread_index() / kWarpSize; }
  static SINGE_FN u32 lane() { return thread_index() % kWarpSize; }

  // Likely tokens tend to be neighbours, so neighbouring chunks go to different warps.
  static SINGE_FN u32 chunk_of(u32 lane) { return lane * kWarpsOfBlock + warp(); }

  static SINGE_FN f32 weight(f32 score, f32 max) {
    return rough_exp2((score - max) * 1.442695041f);
  }

  static SINGE_FN Cutoff cutoff_at(u32 key) {
    return {{from_key(larger(key, to_key(kLowestFinite))), 0}};
  }

  SINGE_FN const X* logit_at(u32 row, u32 index) const {
    return logits + Index(row * row_stride + (kWidth > 1 ? index : index * token_stride));
  }

  SINGE_FN const f32* noise_at(u32 row, u32 index) const {
    return noise + Index(Index(row) * vocabulary + index);
  }

  SINGE_FN f32 score_of(X logit) const {
    f32 score;
    Program::run(logit, inverse_temperature, score);
    return score;
  }

  // A warp reads a chunk. No load is under a condition, so all of a batch are in flight together,
  // and the compiler drops those of the noise where `use` ignores it.
  template <class Use>
  SINGE_FN void for_each_batch(u32 row, u32 chunk, Use use) const {
    const u32 end = smaller((chunk + 1) * chunk_length, vocabulary);
#pragma unroll 1
    for (u32 start = chunk * chunk_length; start < end; start += kBatch * kWarpSize) {
      Batch batch;
#pragma unroll
      for (int p = 0; p < kBatch / kWidth; ++p) {
        const u32 first = start + (p * kWarpSize + lane()) * kWidth;
        const u32 inside = smaller(first, end - kWidth);
        const Pack<X, kWidth> x = {load_global<sizeof x>(logit_at(row, inside))};
        const Pack<f32, kWidth> q = {load_global<sizeof q>(noise_at(row, inside))};
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          batch.tokens[p * kWidth + k] = {first < end ? score_of(x[k]) : lowest<f32>(), first + k};
          batch.noise[p * kWidth + k] = q[k];
        }
      }
      use(batch);
    }
  }

  SINGE_FN Summary summarize(u32 row, u32 chunk) const {
    Summary own = {lowest<f32>()};
    for_each_batch(row, chunk, [&](const Batch& batch) {
      f32 max = own.max;
#pragma unroll
      for (const Token& token : batch.tokens) max = max_or_nan(max, token.score);
      max = from_key(max_in_warp(to_key(max == max ? max : highest<f32>())));
      if constexpr (!kTopK) {
        const f32 finite_max = larger(max, kLowestFinite);
        own.mass *= weight(own.max, finite_max);
        own.best_ratio *= weight(own.max, finite_max);
#pragma unroll
        for (int k = 0; k < kBatch; ++k) {
          const f32 score = batch.tokens[k].score;
          const f32 ratio = weight(score, finite_max) * rough_reciprocal(batch.noise[k]);
          own.mass += weight(score, finite_max);
          if (ratio > own.best_ratio) own.best_ratio = ratio, own.best_score = score;
        }
      }
      own.max = max;
    });
    if constexpr (kTopK) return own;
    const u64 best = max_in_warp(u64(to_key(own.best_ratio)) << 32 | to_key(own.best_score));
    return {own.max, f32(sum_in_warp(u64(own.mass * kFixedOne))) / kFixedOne, from_key(best >> 32),
            from_key(best)};
  }

  // Calls `use(token, noise, admitted)` on at least the tokens that `cutoff` admits, but skips a
  // thread's chunk unless it is `wanted`.
  template <class Use>
  SINGE_FN void visit(const Candidates& own, Cutoff cutoff, Use use, bool wanted = true) const {
    if (kTopK && own.gathered) return use(own.token, own.token_noise, cutoff.admits(own.token));
    for (u32 lanes = ballot(wanted && own.chunk.max >= cutoff.score); lanes; lanes &= lanes - 1) {
      for_each_batch(own.row, chunk_of(lowest_set_bit(lanes)), [&](const Batch& batch) {
#pragma unroll
        for (int k = 0; k < kBatch; ++k)
          use(batch.tokens[k], batch.noise[k], cutoff.admits(batch.tokens[k]));
      });
    }
  }

  // Gives each admitted token a thread of its own, if there are enough.
  SINGE_FN void gather(Candidates& own, Cutoff cutoff) const {
    if (thread_index() == 0) write_shared(kGatheredCount, 0u);
    sync_block();
    visit(own, cutoff, [&](Token token, f32, bool admitted) {
      if (!admitted) return;
      const u32 place = increment_shared(kGatheredCount);
      if (place < kThreads) write_shared(kGathered + place * sizeof token, token);
    });
    sync_block();
    const u32 count = read_shared<u32>(kGatheredCount);
    own.gathered = count <= kThreads;
    own.token = {lowest<f32>(), 0};
    if (own.gathered && thread_index() < count) {
      own.token = read_shared<Token>(kGathered + thread_index() * sizeof(Token));
      own.token_noise = load(noise_at(own.row, own.token.index));
    }
  }

  // At least k tokens reach the k-th largest of the chunks' maxima, and seldom many more.
  SINGE_FN Cutoff top_k_cutoff(Candidates& own) const {
    const Cutoff bound = cutoff_at(radix_select(top_k, [&](auto count) {
      if (own.chunk.max > lowest<f32>()) count(to_key(own.chunk.max));
    }));
    gather(own, bound);
    const u32 key = radix_select(top_k, [&](auto count) {
      visit(own, bound, [&](Token token, f32, bool admitted) {
        if (admitted) count(to_key(token.score));
      });
    });
    return cutoff_at(larger(key, to_key(bound.score)));
  }

  static SINGE_FN f32 total_of(f32 mass) { return f32(sum_in_block(u64(mass * kFixedOne))); }

  SINGE_FN f32 mass_of(const Candidates& own, Cutoff cutoff, f32 max) const {
    f32 mass = 0;
    visit(own, cutoff, [&](Token token, f32, bool admitted) {
      mass += admitted ? weight(token.score, max) : 0;
    });
    return total_of(mass);
  }

  // The index of the admitted token with the highest ratio, and the first of several.
  SINGE_FN u32 winner_of(const Candidates& own, Cutoff cutoff, f32 max) const {
    bool may_win = true;
    if constexpr (!kTopK) {
      constexpr f32 kMargin = 0.999f;  // a summary's ratio is rounded otherwise
      const f32 ratio = own.chunk.best_ratio * weight(own.chunk.max, max);
      const f32 reached = own.chunk.best_score > cutoff.score ? ratio : 0;
      may_win = ratio >= kMargin * from_key(max_in_block(to_key(reached)));
    }
    u64 best = 0;
    const auto compete = [&](Token token, f32 noise, bool admitted) {
      const f32 ratio = weight(token.score, max) * rough_reciprocal(noise);
      const u64 entry = u64(bit_cast<u32>(ratio)) << 32 | ~token.index;
      if (admitted & (entry > best)) best = entry;
    };
    visit(own, cutoff, compete, may_win);
    // Somebody wins, unless another stream writes the logits meanwhile.
    return smaller(~u32(max_in_block(best)), vocabulary - 1);
  }

  SINGE_FN u32 draw(Candidates& own) const {
    const f32 max = from_key(max_in_block(to_key(own.chunk.max)));
    if (max == lowest<f32>() || max == highest<f32>()) return 0;

    Cutoff cutoff = kTopK ? top_k_cutoff(own) : cutoff_at(0);
    f32 nucleus = 0;
    if (top_p < 1) {
      nucleus = top_p * (kTopK ? mass_of(own, cutoff, max)
                               : total_of(own.chunk.mass * weight(own.chunk.max, max)));
    }
    // Min-p comes last, so it leaves the nucleus as it is. If the sum rounds down, ties are out.
    const f32 least = max + log_min_p;
    if (least >= cutoff.score) cutoff = {{least, least - max < log_min_p ? vocabulary : 0}};

    while (true) {
      const u32 winner = winner_of(own, cutoff, max);
      if (top_p >= 1) return winner;
      cutoff = {{score_of(load(logit_at(own.row, winner))), winner + 1}};
      const f32 above = mass_of(own, cutoff, max);
      if (above < nucleus || above == 0) return winner;
    }
  }
};

}  // namespace singe
