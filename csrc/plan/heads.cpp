#include "plan/heads.h"

namespace singe {

void lift(OptionalHeads& heads, Bindings& bindings) {
  bindings.add_to_key({static_cast<int>(heads.dtype), heads.view.has_value()});
  if (heads.view) bindings.lift(*heads.view);
}

int64_t reach_of(const View& view, std::array<int64_t, 4> sizes) {
  int64_t last = 0;
  for (int dim = 0; dim < 4; ++dim) last += (sizes[dim] - 1) * view.strides[dim];
  return last;
}

bool has_aligned_heads(const View& view, DType dtype, int bytes) {
  const uint64_t starts = view.strides[kTokens] | view.strides[kHeads] | view.strides[kBatch];
  return view.strides[kChannels] == 1 && (view.address | starts * size_of(dtype)) % bytes == 0;
}

void put_heads(Launch& launch, const std::optional<View>& view) {
  view ? launch.put_bound(view->slot, view->address) : launch.put(uint64_t(0));
  for (int dim = 0; dim < 4; ++dim) launch.put_index(view ? view->strides[dim] : 0);
}

}  // namespace singe
