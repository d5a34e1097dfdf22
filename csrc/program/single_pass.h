// Programs whose reductions need only one reading of the elements, as a reducing kernel runs them.
#pragma once

#include <optional>

#include "program/program.h"

namespace singe {

// The sum or the mean of `(values - mean(values))^2`, with both over the same dims. It is written
// as two reductions, but a kernel can find it in one pass, and its derivative needs no sum.
struct Deviations {
  NodeId values, centred;
};

std::optional<Deviations> deviations_of(const Program& program, const Node& reduction);

// Whether a reduction needs the result of no other.
bool is_ready(const Program& program, int reduction);

// Whether `reductions` have the same dims and an input in common, and a thread has room for them.
bool can_share_pass(const Program& program, std::span<const int> reductions);

// An output of a single pass is one of these two.
inline bool is_mapped(const ProgramOutput& output) { return output.direct.reductions.empty(); }
inline bool is_finished(const ProgramOutput& output) {
  return !is_mapped(output) && output.direct.inputs.empty();
}

// The reductions that finished outputs read, in their order.
std::vector<int> finished_reductions(const Program& program);

struct SinglePass {
  std::vector<int> reductions;
  const Program* prologue;  // from the same inputs to what each combines, then the mapped outputs
  const Program* epilogue;  // from the combined values to the finished outputs
  bool saves_reading;       // its results share an input, and so gain by sharing the pass
};

// Nothing if the program takes more.
const std::optional<SinglePass>& as_single_pass(const Program& program);

// What a kernel must know to run a reduction in such a pass.
struct Combiner {
  std::string type;  // of kernels/
  int state_bytes;
};

// Only the combiner of a norm depends on `order`.
Combiner combiner_of(const Program& program, const Node& reduction, double order, bool wide_index);

}  // namespace singe
