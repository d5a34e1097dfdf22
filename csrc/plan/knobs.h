#pragma once
#include <cstdint>
namespace singe {
inline int64_t knobs[16] = {};
inline int64_t knob(int index, int64_t usual) { return knobs[index] ? knobs[index] - 100 : usual; }
template <class B>
void knobs_to_key(B& bindings) {
  for (int64_t k : knobs) bindings.add_to_key({k});
}
}  // namespace singe
