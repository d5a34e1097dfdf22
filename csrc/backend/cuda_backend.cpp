#include "backend/cuda_backend.h"

#include "runtime/kernel_cache.h"

namespace singe {
namespace {

Kernel& kernel_of(Step& step, int architecture) {
  if (step.kernel) return *step.kernel;
  const Launch& launch = step.launch;
  std::string identity =
      c10::str(architecture, " ", launch.compiled_threads(), " ", launch.cluster_blocks, " ",
               launch.resident_blocks, " ", launch.wide_index, launch.variant);
  for (const Launch::Part& part : launch.parts) identity += c10::str(" ", part.program);
  step.kernel = &Kernel::find(identity);
  return *step.kernel;
}

class CudaBackend final : public Backend {
  Target target(c10::Device device) const override {
    const Gpu& gpu = gpu_at(device.index());
    return {gpu.architecture, gpu.multiprocessors, gpu.l2_bytes, gpu.threads_per_multiprocessor};
  }

  bool would_compile(Step& step, c10::Device device) override {
    return !(step.kernel ? *step.kernel : kernel_of(step, target(device).architecture)).is_loaded();
  }

  void compile(std::span<const Launch> launches, c10::Device device) override {
    std::set<std::string> sources;
    for (const Launch& launch : launches) sources.insert(kernel_source(launch));
    compile_ahead(sources, target(device).architecture);
  }

  void run(Step& step, const Request& request) override {
    const Launch& launch = step.launch;
    const Gpu& gpu = gpu_at(request.device.index());
    Kernel& kernel = kernel_of(step, gpu.architecture);
    if (!kernel.is_loaded()) kernel.load(gpu, kernel_source(launch), kernel_name(launch));
    void* stream =
        c10::impl::getDeviceGuardImpl(at::kCUDA)->getStream(request.device).native_handle();
    const Grid grid = {unsigned(launch.blocks), unsigned(launch.threads),
                       unsigned(launch.shared_bytes)};
    launch_kernel(gpu, kernel.handle(), grid, stream, request.parameters);
  }
};

}  // namespace

Backend& cuda_backend() {
  static CudaBackend& backend = *new CudaBackend;
  return backend;
}

}  // namespace singe
