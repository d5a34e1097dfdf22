#include "plan/segment_sum.h"

#include <bit>

#include "program/gathers.h"

namespace singe {
namespace {

constexpr int kGapPacks = 128;  // as in the kernel

}  // namespace

void lift(SegmentSum& s, Bindings& bindings) {
  bindings.add_to_key({int64_t(s.term), int64_t(s.weight), int64_t(s.total), int64_t(s.key),
                       s.is_first, s.is_weighted, s.zeroes_gaps, s.rows, s.columns, s.total_rows,
                       s.repeats});
  for (View* view : {&s.terms, &s.weights, &s.keys, &s.order, &s.totals, &s.parts, &s.part_keys})
    bindings.lift(*view);
}

void plan(const SegmentSum& s, const Target&, std::vector<Launch>& launches) {
  const int64_t reach = std::max(s.rows, s.total_rows) * s.columns;
  const Program& program = s.is_weighted ? weighted_term(s.term, s.weight, s.total)
                                         : conversion(s.term, computed(s.total));
  Launch launch("segment_sum", program, reach > kLargestNarrowIndex);
  const int element = size_of(s.term);
  launch.width = 1 << std::countr_zero(s.columns | s.terms.address / element |
                                       std::min(kPackBytes / element, 8));
  const int64_t packs = s.columns / launch.width;
  launch.pack_bytes = launch.width * element;
  launch.accumulates = true;
  launch.threads = 128;
  const int64_t spans = divide_up(packs, kGapPacks);
  const int64_t gap_warps = s.zeroes_gaps ? divide_up(s.total_rows, kWarpSize) * spans : 0;
  const int64_t gap_blocks = divide_up(gap_warps * kWarpSize, launch.threads);
  launch.blocks = gap_blocks + divide_up(divide_up(s.rows, kSegmentChunk) * packs, launch.threads);

  launch.spell("SegmentSum<Program, ", traits(s.term).device_type, ", ",
               traits(s.total).device_type, ", ", traits(s.key).device_type, ", ", launch.width,
               ", ", kSegmentChunk, s.is_first ? ", true" : ", false");
  if (s.is_weighted) launch.spell(", true, ", traits(s.weight).device_type);
  launch.spell(">");
  for (const View* view :
       {&s.terms, &s.weights, &s.keys, &s.order, &s.totals, &s.parts, &s.part_keys})
    launch.put_bound(view->slot, view->address);
  launch.put_index(s.rows);
  launch.put_index(s.columns);
  launch.put_index(s.total_rows);
  launch.put_index(gap_blocks);
  for (const int64_t divisor : {packs, spans, s.repeats}) launch.put_divider(divisor);
  launch.align(8);
  add_launch(std::move(launch), launches);
}

}  // namespace singe
