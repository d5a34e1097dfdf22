// Plans are position-independent. Addresses and numbers are lifted out of a problem before it is
// planned, and added back into the kernel's parameters at each launch. So a call that differs from
// an earlier one only in those can reuse its plan.
#pragma once

#include "plan/launch.h"
#include "plan/problem.h"

namespace singe {

struct Bindings {
  // Starts on a call, for the planner that `planner` identifies.
  void reset(const void* planner, const Target& target);

  // For all that a plan depends on.
  void add_to_key(std::initializer_list<int64_t> words) {
    for (const int64_t word : words) key.push_back(word);
  }

  // Leaves of the address only the low bits that a plan depends on, and gives the view its slot.
  void lift(View& view);

  // Returns the first of their two slots.
  int lift(const std::array<std::byte, 16>& bits);

  // The parameters of `launch` for this call.
  void bind(const Launch& launch, std::string& parameters) const;

  std::vector<uint64_t> values;  // by slot; the first two are the workspace and its tag
  std::vector<int64_t> key;
  std::vector<std::pair<uintptr_t, uintptr_t>> ranges;  // of memory that the call may touch
};

}  // namespace singe
