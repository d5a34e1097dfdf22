#include "backend/backend.h"

#include <random>

#include "backend/cuda_backend.h"
#include "plan/planner.h"

namespace singe {
namespace {

// The plans that a thread used last, direct-mapped. Every layer of a model makes the same calls, so
// even with sizes that change at each step, nearly all are found here.
class PlanCache {
 public:
  std::vector<Step>& find(const std::vector<int64_t>& shape, Problem& problem,
                          const Target& target) {
    uint64_t hash = 0;
    for (const int64_t word : shape) hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    Entry& entry = entries_[hash >> (64 - kIndexBits)];
    if (entry.shape != shape) {
      std::vector<Launch> launches;
      plan(problem, target, launches);
      size_t bytes = std::span(shape).size_bytes();
      for (const Launch& launch : launches) bytes += launch.host_bytes();
      evict(entry);
      while (bytes_ > 0 && bytes_ + bytes > kMostBytes) evict(entries_[hand_++ % entries_.size()]);
      entry = {
          shape, {std::move_iterator(launches.begin()), std::move_iterator(launches.end())}, bytes};
      bytes_ += bytes;
    }
    return entry.steps;
  }

 private:
  static constexpr int kIndexBits = 10;
  // A usual plan takes 2 KB, and that of a concat 100 bytes for each input.
  static constexpr size_t kMostBytes = 8 << 20;

  struct Entry {
    std::vector<int64_t> shape;
    std::vector<Step> steps;
    size_t bytes = 0;
  };

  void evict(Entry& entry) { bytes_ -= std::exchange(entry, {}).bytes; }

  std::vector<Entry> entries_{1 << kIndexBits};
  size_t bytes_ = 0, hand_ = 0;
};

// Kept from call to call, so that a call allocates nothing.
struct Scratch {
  PlanCache plans;
  Bindings bindings;
  std::string parameters;
  std::mt19937_64 tags{std::random_device{}()};
};

// Allocators serve the current device. torch's own guard puts the earlier one back even if it is
// the same, which takes 0.2 µs in the driver.
class DeviceScope {
 public:
  explicit DeviceScope(c10::Device device)
      : devices_(*c10::impl::getDeviceGuardImpl(device.type())),
        earlier_(devices_.exchangeDevice(device)),
        changed_(earlier_ != device) {}
  ~DeviceScope() {
    if (changed_) devices_.uncheckedSetDevice(earlier_);
  }

 private:
  const c10::impl::DeviceGuardImplInterface& devices_;
  c10::Device earlier_;
  bool changed_;
};

// Asked each time, since a user may replace the one for CUDA.
c10::Allocator* allocator_for(c10::Device device) {
  return device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator()
                          : c10::GetAllocator(device.type());
}

thread_local Backend* meta_backend = nullptr;
thread_local bool tracing = false;
std::atomic<Backend*> cpu_backend = nullptr;

}  // namespace

void Backend::solve(Problem problem, c10::Device device) {
  thread_local Scratch own;
  auto& [plans, bindings, parameters, tags] = own;
  const Target gpu = target(device);
  bindings.lift_from(problem);
  bindings.shape.insert(bindings.shape.end(),
                        {gpu.architecture, gpu.multiprocessors, gpu.l2_bytes});
  for (Step& step : plans.find(bindings.shape, problem, gpu)) {
    c10::DataPtr workspace;
    if (step.launch.workspace_bytes > 0 && !device.is_meta()) {
      const DeviceScope scope(device);
      workspace = allocator_for(device)->allocate(step.launch.workspace_bytes);
      bindings.values[kRendezvousSlot] = reinterpret_cast<uintptr_t>(workspace.get());
      // One bit of the tag is always set, since a wiped counter is zero.
      bindings.values[kRendezvousSlot + 1] = (tags() | (kMaxSplits + 1)) & ~uint64_t(kMaxSplits);
    }
    bindings.bind(step.launch, parameters);
    run(step, {device, parameters.data(), problem, bindings});
  }
  recycle(std::move(problem));
}

void set_meta_backend(Backend* backend) { meta_backend = backend; }
void set_cpu_backend(Backend* backend) { cpu_backend = backend; }

void set_traced(bool traced) { tracing = traced; }
bool is_traced() { return tracing; }

Backend* backend_for(c10::Device device) {
  if (tracing) return nullptr;
  // A ROCm build of torch calls its devices CUDA too.
  if (device.is_cuda() && SINGE_CUDA_MAJOR > 0) return &cuda_backend();
  return device.is_meta() ? meta_backend : device.is_cpu() ? cpu_backend.load() : nullptr;
}

Tensor allocate(const Shape& shape, ScalarType dtype, c10::Device device) {
  if (!device.is_cuda() || tracing) {
    return at::empty_strided_symint(shape.sizes, shape.strides, at::dtype(dtype).device(device));
  }
  // Past the dispatcher, as ATen's own kernels do: it is faster, and deterministic mode does not
  // fill memory that is about to be written.
  const DeviceScope scope(device);
  return at::detail::empty_strided_generic(
      c10::asIntArrayRefUnchecked(shape.sizes), c10::asIntArrayRefUnchecked(shape.strides),
      allocator_for(device), c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype);
}

}  // namespace singe
