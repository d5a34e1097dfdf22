#pragma once

#include <stdexcept>

namespace singe {

// A request that cannot be met. The op layer adds the op's name and raises it in Python.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A dtype, layout or mode that an operation is not defined for.
struct Unsupported : Refusal {
  using Refusal::Refusal;
};

}  // namespace singe
