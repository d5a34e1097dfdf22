// The planner of one launch of kernels/segment_sum.cuh.
#pragma once

#include "plan/bindings.h"

namespace singe {

// The rows that one thread adds up. A launch leaves two rows of parts for each so many.
inline constexpr int kSegmentChunk = 32;

// All views are dense. One that the launch has no use for is empty.
struct SegmentSum {
  DType term, weight, total, key;
  bool is_first, is_weighted;
  bool zeroes_gaps;  // the rows of the totals that no key names
  int64_t rows, columns, total_rows;
  int64_t repeats;  // how many rows in turn share one of `terms`
  View terms, weights, keys, order, totals, parts, part_keys;
};

// Whether that beats zeroing all rows first. A warp must fill its stores from one row, and enough
// rows must be spared.
inline bool gains_by_zeroing_gaps(int64_t rows, int64_t total_rows, int64_t row_bytes) {
  return row_bytes % kPackBytes == 0 && row_bytes >= kWarpSize * kPackBytes &&
         8 * rows >= total_rows;
}

void lift(SegmentSum& sum, Bindings& bindings);
void plan(const SegmentSum& sum, const Target& target, std::vector<Launch>& launches);

}  // namespace singe
