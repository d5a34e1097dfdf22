// Plans are position-independent. Addresses and numbers are lifted out of a problem before it is
// planned, and added back into the kernel's parameters at each launch. So a call that differs from
// an earlier one only in those can reuse its plan.
#pragma once

#include "plan/launch.h"
#include "plan/problem.h"

namespace singe {

struct Bindings {
  // Leaves of each address only the low bits that a plan depends on.
  void lift_from(Problem& problem);

  // The parameters of `launch` for this call.
  void bind(const Launch& launch, std::string& parameters) const;

  std::vector<uint64_t> values;  // by slot; the first two are the workspace and its tag
  std::vector<int64_t> shape;    // all the rest of the problem
};

}  // namespace singe
