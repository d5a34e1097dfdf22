// The planner of sampling, which filters each row of logits and draws a token from it.
#pragma once

#include "plan/bindings.h"

namespace singe {

inline constexpr int64_t kLargestVocabulary = int64_t(1) << 30;

// As the kernel's fields. A `top_k` of 0, a `top_p` of 1 and a `log_min_p` of -inf filter nothing.
struct Filters {
  float inverse_temperature;
  uint32_t top_k;
  float top_p, log_min_p;
};

struct Sampling {
  DType dtype;
  int64_t rows, vocabulary;
  View logits;        // with its strides over tokens and rows, in that order
  View noise, drawn;  // dense
  Filters filters;
  int filters_slot = 0;
};

void lift(Sampling& sampling, Bindings& bindings);
void plan(const Sampling& sampling, const Target& target, std::vector<Launch>& launches);

}  // namespace singe
