// The planner of one launch of kernels/segment_sum.cuh.
#pragma once

#include "plan/bindings.h"

namespace singe {

// The rows that one thread adds up. A launch leaves two rows of parts for each so many.
inline constexpr int kSegmentChunk = 32;

// All views are dense. One that the launch has no use for is empty.
struct SegmentSum {
  DType term, total, key;
  bool is_first;
  int64_t rows, columns, total_rows;
  View terms, keys, order, totals, parts, part_keys;
};

void lift(SegmentSum& sum, Bindings& bindings);
void plan(const SegmentSum& sum, const Target& target, std::vector<Launch>& launches);

}  // namespace singe
