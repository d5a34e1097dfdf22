// Adds up the rows that have equal keys, which are sorted: the gradient of a gather.
//
// A thread takes one pack of `kChunk` rows in turn, whatever their keys, so a key that repeats
// costs no more than others. A segment that crosses the edge of a chunk leaves its part as a row of
// a shorter list, for the next launch to add up in the same way. The order is fixed.
//
// The first `gap_blocks` do something else: they zero the rows of the totals that no key names.
#pragma once

#include "convert.cuh"
#include "divider.cuh"

namespace singe {

// The first launch finds its rows through `order`. For a later one, a negative key is an unused
// row.
template <class Program, class Term, class Total, class Key, int kWidth, int kChunk, bool kFirst,
          bool kWeighted = false, class Weight = Term>
struct alignas(8) SegmentSum {
  using Sum = Computed<Total>;
  using Sums = Lanes<Sum, kWidth>;
  static constexpr int kUnroll = 4;
  static constexpr int kGapPacks = 128;  // the span of a row that one warp zeroes

  const Term* terms;
  const Weight* weights;  // one for each row
  const Key* keys;
  const i64* order;
  Total* totals;  // a row for each key
  Sum* parts;     // two rows for each chunk: the segments that cross its start and its end
  Key* part_keys;
  Index rows, columns, total_rows, gap_blocks;
  Divider<Index> packs_per_row, spans_per_row;
  Divider<Index> repeats;  // so many rows in turn share one of `terms`

  SINGE_FN void run() const {
    if (kFirst && block_index() < gap_blocks) return zero_gaps();
    Index chunk = (block_index() - gap_blocks) * kThreads + thread_index();
    const Index column = packs_per_row.take(chunk) * kWidth, begin = chunk * kChunk;
    wait_for_previous_kernel();
    if (begin >= rows) return;
    const Index end = smaller<Index>(begin + kChunk, rows);
    const Key first = load(keys + begin), last = load(keys + end - 1);
    if (kFirst && first < 0) fail_assertion("singe::_gather_backward: the index is in range");
    const bool continues = begin > 0 && first >= 0 && load(keys + begin - 1) == first;
    const bool goes_on = end < rows && last >= 0 && load(keys + end) == last;
    if (column == 0 && rows > kChunk) {
      store(part_keys + 2 * chunk, continues ? first : Key(-1));
      store(part_keys + 2 * chunk + 1, goes_on ? last : Key(-1));
    }
    if (!kFirst && is_unused(begin, end)) return;

    Key key = first;
    Sums sums = {};
    const auto finish_segment = [&](bool crosses_end) {
      const bool crosses_start = continues && key == first;
      if (crosses_start) write(parts, 2 * chunk, column, sums);
      if (crosses_end) write(parts, 2 * chunk + 1, column, crosses_start ? Sums{} : sums);
      if (!crosses_start && !crosses_end && key >= 0) write(totals, key, column, sums);
    };
#pragma unroll 1
    for (Index row = begin; row < end; row += kUnroll) {
      Key next[kUnroll];
      Pack<Term, kWidth> packs[kUnroll] = {};
      [[maybe_unused]] Weight factors[kUnroll] = {};
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const Index own = smaller<Index>(row + u, end - 1);
        const Index source = kFirst ? Index(load(order + own)) : own;
        next[u] = load(keys + own);
        if constexpr (kWeighted) factors[u] = load(weights + source);
        const Index stored = kFirst ? repeats.quotient(source) : source;
        if (row + u < end && next[u] >= 0)
          packs[u].words = load_global<sizeof packs[u]>(terms + stored * columns + column);
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (next[u] != key) finish_segment(false), key = next[u], sums = {};
        if (row + u < end) add(sums, packs[u], factors[u]);
      }
    }
    finish_segment(goes_on);
  }

 private:
  // Each lane of a warp looks for one row among the keys.
  SINGE_FN void zero_gaps() const {
    const u32 lane = thread_index() % 32;
    Index group = Index(block_index()) * (kThreads / 32) + thread_index() / 32;
    const Index start = spans_per_row.take(group) * kGapPacks, row = group * 32 + lane;
    const Index stop = smaller<Index>(start + kGapPacks, packs_per_row.divisor);
    wait_for_previous_kernel();
    for (u32 gaps = ballot(row < total_rows && !is_named(row)); gaps; gaps &= gaps - 1) {
      for (Index pack = start + lane; pack < stop; pack += 32)
        write(totals, group * 32 + lowest_set_bit(gaps), pack * kWidth, Sums{});
    }
  }

  SINGE_FN bool is_named(Index row) const {
    Index at = 0;  // ends at the last key that is not above `row`, if there is one
    for (Index rest = rows; rest > 1; rest -= rest / 2) {
      if (i64(load(keys + at + rest / 2)) <= i64(row)) at += rest / 2;
    }
    return i64(load(keys + at)) == i64(row);
  }

  // Where keys seldom repeat, most chunks of parts are. These loads wait for memory only once.
  SINGE_FN bool is_unused(Index begin, Index end) const {
    bool unused = true;
#pragma unroll
    for (int k = 0; k < kChunk; ++k) unused &= load(keys + smaller<Index>(begin + k, end - 1)) < 0;
    return unused;
  }

  static SINGE_FN void add(Sums& sums, const Pack<Term, kWidth>& pack,
                           [[maybe_unused]] Weight weight) {
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      Sum term;
      if constexpr (kWeighted) {
        Program::run(pack[k], weight, term);
      } else {
        Program::run(pack[k], term);
      }
      sums.lane[k] = sums[k] + term;
    }
  }

  template <class T>
  SINGE_FN void write(T* matrix, Index row, Index column, const Sums& sums) const {
    constexpr int kPart = kWidth * sizeof(T) > 16 ? 16 / sizeof(T) : kWidth;
#pragma unroll
    for (int first = 0; first < kWidth; first += kPart) {
      Lanes<T, kPart> part;
#pragma unroll
      for (int k = 0; k < kPart; ++k) part.lane[k] = convert<T>(sums[first + k]);
      store_global(matrix + row * columns + column + first, Pack<T, kPart>::of(part).words);
    }
  }
};

}  // namespace singe
