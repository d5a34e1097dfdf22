#pragma once

#include "plan/heads.h"

namespace singe {

struct DecodeAttention {
  DType dtype;
  int64_t batch, key_heads, query_heads, tokens, capacity, head_size;
  int64_t window;
  double scale;
  std::optional<double> softcap;
  View q, k, v, out;
  OptionalHeads mask, lengths, sinks;  // the mask has keys in the place of channels
};

inline constexpr int64_t kLargestHeadSize = 256, kMostDecodedTokens = 16;
inline constexpr int64_t kLongestCache = int64_t(1) << 30;

void lift(DecodeAttention& attention, Bindings& bindings);
void plan(const DecodeAttention& attention, const Target& target, std::vector<Launch>& launches);

}  // namespace singe
