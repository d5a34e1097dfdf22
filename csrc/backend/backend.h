// Where a call's work goes: to kernels, to ATen, or nowhere, for tensors that hold no data.
#pragma once

#include "plan/bindings.h"
#include "tensor/operands.h"
#include "tensor/shape.h"

namespace singe {

class Kernel;

struct Step {
  explicit Step(Launch launch) : launch(std::move(launch)) {}

  Launch launch;
  Kernel* kernel = nullptr;  // once it has been looked up
};

// What one call adds to a step.
struct Request {
  c10::Device device;
  void* parameters;
  const Problem& problem;
  const Bindings& bindings;
};

// Takes the planner's launches: a GPU runs them, and `singe_ops.plan` lists them.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual Target target(c10::Device device) const = 0;
  virtual void run(Step& step, const Request& request) = 0;

  void solve(Problem problem, c10::Device device);
};

// Null where ops run as their definition in ATen, and for meta tensors.
Backend* backend_for(c10::Device device);

// While set, they take meta tensors of this thread, and CPU tensors of every thread.
void set_meta_backend(Backend* backend);
void set_cpu_backend(Backend* backend);

// While set, this thread's calls run as their definition in ATen on every device, for a compiler
// to trace.
void set_traced(bool traced);
bool is_traced();

// Calls `solve` with the device's backend, or else `define`, which computes the same by ATen.
template <class Solve, class Define>
void solve_or_define(c10::Device device, Solve solve, Define define) {
  if (Backend* backend = backend_for(device)) {
    solve(*backend);
  } else if (!device.is_meta()) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    define();
  }
}

// Fills `out`, by kernels from `describe()` or by ATen from `define()`.
template <class Describe, class Define>
void produce(const Tensor& out, Describe describe, Define define) {
  const auto solve = [&](Backend& backend) {
    if (out.numel() > 0) backend.solve(describe(), out.device());
  };
  solve_or_define(out.device(), solve, [&] { out.copy_(define()); });
}

Tensor allocate(const Shape& shape, ScalarType dtype, c10::Device device);

}  // namespace singe
