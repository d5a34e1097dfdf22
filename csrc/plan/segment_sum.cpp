#include "plan/segment_sum.h"

#include <bit>

namespace singe {

void lift(SegmentSum& s, Bindings& bindings) {
  bindings.add_to_key({int64_t(s.term), int64_t(s.total), int64_t(s.key), s.is_first, s.rows,
                       s.columns, s.total_rows});
  for (View* view : {&s.terms, &s.keys, &s.order, &s.totals, &s.parts, &s.part_keys})
    bindings.lift(*view);
}

void plan(const SegmentSum& s, const Target&, std::vector<Launch>& launches) {
  const int64_t reach = std::max(s.rows, s.total_rows) * s.columns;
  Launch launch("segment_sum", conversion(s.term, computed(s.total)), reach > kLargestNarrowIndex);
  const int element = size_of(s.term);
  launch.width = 1 << std::countr_zero(s.columns | s.terms.address / element |
                                       std::min(kPackBytes / element, 8));
  const int64_t packs = s.columns / launch.width;
  launch.pack_bytes = launch.width * element;
  launch.accumulates = true;
  launch.threads = 128;
  launch.blocks = divide_up(divide_up(s.rows, kSegmentChunk) * packs, launch.threads);

  launch.spell("SegmentSum<Program, ", traits(s.term).device_type, ", ",
               traits(s.total).device_type, ", ", traits(s.key).device_type, ", ", launch.width,
               ", ", kSegmentChunk, s.is_first ? ", true>" : ", false>");
  for (const View* view : {&s.terms, &s.keys, &s.order, &s.totals, &s.parts, &s.part_keys})
    launch.put_bound(view->slot, view->address);
  launch.put_index(s.rows);
  launch.put_index(s.columns);
  launch.put_divider(packs);
  launch.align(8);
  add_launch(std::move(launch), launches);
}

}  // namespace singe
