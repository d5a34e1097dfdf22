// Where a call's work goes: to kernels, to ATen, or nowhere, for tensors that hold no data.
#pragma once

#include "plan/planner.h"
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
  const Bindings& bindings;
};

// Takes the planner's launches: a GPU runs them, and `singe_ops.plan` lists them.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual Target target(c10::Device device) const = 0;
  virtual void run(Step& step, const Request& request) = 0;

  // Whether running `step` would first wait for a compiler, and a way to wait once for many.
  virtual bool would_compile(Step&, c10::Device) { return false; }
  virtual void compile(std::span<const Launch>, c10::Device) {}

  // Plans a call, or finds its plan, and runs that. `lift` and `plan` are as in plan/planner.h.
  template <class Description>
  void solve(Description description, c10::Device device) {
    static char identity;  // by its address
    const Target gpu = target(device);
    lift(description, start(&identity, gpu));
    run_plan([&](std::vector<Launch>& launches) { plan(description, gpu, launches); }, device);
    if constexpr (std::is_same_v<Description, Problem>) recycle(std::move(description));
  }

 private:
  static Bindings& start(const void* planner, const Target& target);
  void run_plan(c10::function_ref<void(std::vector<Launch>&)> make_plan, c10::Device device);
};

// Runs `call`, which solves several problems. If one of them lacks its kernel, `call` is run once
// more with no launches, to find the other kernels and compile them side by side. So it must do
// nothing but allocate and solve.
void compiling_together(c10::function_ref<void()> call);

// Null where ops run as their decomposition into ATen ops, and for meta tensors.
Backend* backend_for(c10::Device device);

// While set, they take meta tensors of this thread, and CPU tensors of every thread.
void set_meta_backend(Backend* backend);
void set_cpu_backend(Backend* backend);

// While set, this thread's calls run as their decomposition into ATen ops on every device, for a
// compiler to trace.
void set_traced(bool traced);
bool is_traced();

// Calls `solve` with the device's backend, or else `decompose`, which computes the same by ATen.
template <class Solve, class Decompose>
void solve_or_decompose(c10::Device device, Solve solve, Decompose decompose) {
  if (Backend* backend = backend_for(device)) {
    solve(*backend);
  } else if (!device.is_meta()) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    decompose();
  }
}

// Fills `out`, by kernels from `describe()` or by ATen from `decompose()`.
template <class Describe, class Decompose>
void produce(const Tensor& out, Describe describe, Decompose decompose) {
  const auto solve = [&](Backend& backend) {
    if (out.numel() > 0) backend.solve(describe(), out.device());
  };
  solve_or_decompose(out.device(), solve, [&] { out.copy_(decompose()); });
}

Tensor allocate(const Shape& shape, ScalarType dtype, c10::Device device);

}  // namespace singe
