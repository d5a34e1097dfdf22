// Plans are position-independent. Addresses and numbers are lifted out of a problem before it is
// planned, and added back into the kernel's parameters at each launch. So a call that differs from
// an earlier one only in those can reuse its plan.
#pragma once

#include <utility>

#include "plan/launch.h"
#include "plan/problem.h"

namespace singe {

struct Bindings {
  // Starts on a call, for the planner that `planner` identifies.
  void reset(const void* planner, const Target& target);

  // For all that a plan depends on.
  [[gnu::always_inline]] void add_to_key(std::initializer_list<int64_t> words) {
    std::ranges::copy(words, extend_key(words.size()));
  }

  // Leaves of the address only the low bits that a plan depends on, and gives the view its slot.
  void lift(View& view);

  // Returns the first of their two slots.
  int lift(const std::array<std::byte, 16>& bits);

  // The parameters of `launch` for this call.
  void bind(const Launch& launch, std::string& parameters) const;

  std::vector<uint64_t> values;  // by slot; the first two are the workspace and its tag
  std::vector<std::pair<uintptr_t, uintptr_t>> ranges;  // of memory that the call may touch

  std::span<const int64_t> key() const { return {key_.data(), key_size_}; }

 private:
  // A vector's own appends take a tenth of all that a small call does here.
  [[gnu::always_inline]] int64_t* extend_key(size_t words) {
    if (key_size_ + words > key_.size()) [[unlikely]]
      key_.resize(2 * (key_size_ + words));
    return key_.data() + std::exchange(key_size_, key_size_ + words);
  }

  std::vector<int64_t> key_;
  size_t key_size_ = 0;
};

}  // namespace singe
