#include "plan/bindings.h"

#include <bit>

namespace singe {

void Bindings::lift_from(Problem& problem) {
  constexpr uintptr_t kPhaseMask = 127;
  values.assign(kRendezvousSlot + 2, 0);
  shape.assign({std::bit_cast<int64_t>(problem.program), problem.rank()});
  if (const Rotation& turn = problem.rotation; turn.applies) {
    shape.insert(shape.end(),
                 {-1, turn.interleaved, turn.transposed, turn.half_width, turn.channels});
  }
  for (const Dim& dim : problem.dims) {
    shape.push_back(dim.size);
    shape.push_back(static_cast<int>(dim.role));
    if (dim.role != Role::kPlain)
      shape.insert(shape.end(), {dim.before, dim.source_size, dim.position});
  }
  for (Operand& operand : problem.operands) {
    const std::span<View> views = operand.views();
    shape.push_back(views.size() << 8 | static_cast<int>(operand.layout) << 4 |
                    static_cast<int>(operand.border));
    operand.slot = values.size();
    for (const uint64_t word : std::bit_cast<std::array<uint64_t, 2>>(operand.bits))
      values.push_back(word);
    for (View& view : views) {
      view.slot = values.size();
      values.push_back(view.address & ~kPhaseMask);
      values.push_back(view.end);
      view.address &= kPhaseMask;
      shape.push_back(view.address);
      shape.push_back(view.extent);
      shape.push_back(view.indexed_stride);
      for (const int64_t stride : view.strides) shape.push_back(stride);
    }
  }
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
