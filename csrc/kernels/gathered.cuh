// An input that takes one of its coordinates from a tensor of indices.
#pragma once

#include "operand.cuh"

namespace singe {

// With `kWraps`, a negative index counts from the end.
template <class Table, class Indices, bool kWraps>
struct Gathered {
  using Element = typename Table::Element;

  Table table;  // at position 0 of the indexed dim
  Indices indices;
  Index length, stride;  // of that dim
};

// Its packs are those of the table, moved along the indexed dim. The planner asks for a whole pack
// only where the index stands still along it.
template <int kSlot, class Table, class Indices, bool kWraps, Access kAccess, int kWidth>
struct Input<kSlot, Gathered<Table, Indices, kWraps>, kAccess, kWidth> {
  using T = typename Table::Element;
  using Plain = Input<kSlot, Table, kAccess, kWidth>;

  // A bad index fails in `resolve`. A branch in `fetch` would make each pack's index wait for the
  // one before.
  struct Fetched : Plain::Fetched {
    bool out_of_range;
  };

  Gathered<Table, Indices, kWraps> layout;

  template <bool kHasBoundaries, class At>
  SINGE_FN bool fetch(At at, u32 count, Fetched& fetched) const {
    if constexpr (kAccess == kScattered) {
#pragma unroll
      for (u32 k = 0; k < kWidth; ++k) {
        const Plain row = row_at(layout.indices.locate(at + k).address, k < count, fetched);
        if (k < count && !fetched.out_of_range) fetched.held.lane[k] = row.layout.element(at + k);
      }
      return true;
    } else {
      const auto index = layout.indices.locate(at);
      const Plain row = row_at(index.address, count > 0, fetched);
      if (kHasBoundaries && index.run < count) return false;
      return row.template fetch<kHasBoundaries>(at, fetched.out_of_range ? 0 : count, fetched);
    }
  }

  template <bool kHasBoundaries = false>
  SINGE_FN auto resolve(const Fetched& fetched) const {
    check(fetched);
    return Plain{layout.table}.template resolve<kHasBoundaries>(fetched);
  }

  SINGE_FN T element(Index at) const {
    Fetched fetched = {};
    const Plain row = row_at(layout.indices.locate(at).address, true, fetched);
    check(fetched);
    return row.element(at);
  }

 private:
  SINGE_FN Plain row_at(const typename Indices::Element* index, bool exists,
                        Fetched& fetched) const {
    i64 position = exists ? load(index) : 0;
    if (kWraps && position < 0) position += layout.length;
    const bool is_inside = u64(position) < layout.length;
    fetched.out_of_range |= !is_inside;
    Plain row = {layout.table};
    row.layout.data += is_inside ? Index(position) * layout.stride : 0;
    return row;
  }

  static SINGE_FN void check(const Fetched& fetched) {
    if (fetched.out_of_range) fail_assertion("singe::fused: the index of a gather is in range");
  }
};

}  // namespace singe
