// The host half of kernels/heads.cuh.
#pragma once

#include <optional>

#include "plan/bindings.h"

namespace singe {

// The dims of a view of heads, the last first.
enum HeadDim { kChannels, kTokens, kHeads, kBatch };

// A tensor that a call may leave out.
struct OptionalHeads {
  DType dtype;
  std::optional<View> view = std::nullopt;
};

void lift(OptionalHeads& heads, Bindings& bindings);

// The offset of the last of `sizes` elements.
int64_t reach_of(const View& view, std::array<int64_t, 4> sizes);

// Whether every head starts a pack of `bytes`, and its channels are adjacent.
bool has_aligned_heads(const View& view, DType dtype, int bytes);

void put_heads(Launch& launch, const std::optional<View>& view);

}  // namespace singe
