#include "plan/bindings.h"

#include <bit>

namespace singe {

void Bindings::reset(const void* planner, const Target& target) {
  values.assign(kRendezvousSlot + 2, 0);
  key_size_ = 0;
  add_to_key({std::bit_cast<int64_t>(planner), target.architecture, target.multiprocessors,
              target.l2_bytes, target.threads_per_multiprocessor});
  ranges.clear();
}

void Bindings::lift(View& view) {
  constexpr uintptr_t kPhaseMask = 127;
  ranges.emplace_back(view.address, view.end);
  view.slot = values.size();
  values.push_back(view.address & ~kPhaseMask);
  values.push_back(view.end);
  view.address &= kPhaseMask;
  add_to_key({int64_t(view.address), view.extent, view.indexed_stride});
  for (int64_t* word = extend_key(view.strides.size()); const int64_t stride : view.strides)
    *word++ = stride;
}

int Bindings::lift(const std::array<std::byte, 16>& bits) {
  for (const uint64_t word : std::bit_cast<std::array<uint64_t, 2>>(bits)) values.push_back(word);
  return values.size() - 2;
}

void Bindings::bind(const Launch& launch, std::string& parameters) const {
  parameters = launch.parameters;
  for (const Launch::Relocation& relocation : launch.relocations) {
    uint64_t word;
    std::memcpy(&word, &parameters[relocation.offset], sizeof word);
    word += values[relocation.slot];
    std::memcpy(&parameters[relocation.offset], &word, sizeof word);
  }
}

}  // namespace singe
