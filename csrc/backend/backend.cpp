#include "backend/backend.h"

#include <c10/util/ScopeExit.h>

#include <bit>
#include <random>

#include "backend/cuda_backend.h"

namespace singe {
namespace {

// The plans that a thread used last, direct-mapped. Every layer of a model makes the same calls, so
// even with sizes that change at each step, nearly all are found here.
class PlanCache {
 public:
  std::vector<Step>& find(std::span<const int64_t> key,
                          c10::function_ref<void(std::vector<Launch>&)> make_plan) {
    uint64_t hash = 0;
    // The products do not wait for each other, as those of a chain would.
    for (const int64_t word : key) hash = std::rotl(hash, 7) + word * kMultiplier;
    Entry& entry = entries_[(hash ^ hash >> 32) * kMultiplier >> (64 - kIndexBits)];
    if (!std::ranges::equal(entry.key, key)) {
      std::vector<Launch> launches;
      make_plan(launches);
      size_t bytes = key.size_bytes();
      for (const Launch& launch : launches) bytes += launch.host_bytes();
      evict(entry);
      while (bytes_ > 0 && bytes_ + bytes > kMostBytes) evict(entries_[hand_++ % entries_.size()]);
      entry = {{key.begin(), key.end()},
               {std::move_iterator(launches.begin()), std::move_iterator(launches.end())},
               bytes};
      bytes_ += bytes;
    }
    return entry.steps;
  }

 private:
  static constexpr uint64_t kMultiplier = 0x9e3779b97f4a7c15;
  static constexpr int kIndexBits = 10;
  // A usual plan takes 2 KB, and that of a concat 100 bytes for each input.
  static constexpr size_t kMostBytes = 8 << 20;

  struct Entry {
    std::vector<int64_t> key;
    std::vector<Step> steps;
    size_t bytes = 0;
  };

  void evict(Entry& entry) { bytes_ -= std::exchange(entry, {}).bytes; }

  std::vector<Entry> entries_{1 << kIndexBits};
  size_t bytes_ = 0, hand_ = 0;
};

// A call that solves several problems.
struct Sequence {
  c10::function_ref<void()> call;
  bool is_rehearsed = false;
};

// Kept from call to call, so that a call allocates nothing.
struct Scratch {
  PlanCache plans;
  Bindings bindings;
  std::string parameters;
  std::mt19937_64 tags{std::random_device{}()};
  Sequence* sequence = nullptr;              // that is under way
  std::vector<Launch>* rehearsed = nullptr;  // if set, it takes the launches, and none runs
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

thread_local Scratch scratch;
thread_local Backend* meta_backend = nullptr;
thread_local bool tracing = false;
std::atomic<Backend*> cpu_backend = nullptr;

// Lists the launches of a call that is already under way, whose plan and bindings are set aside.
void rehearse(c10::function_ref<void()> call, std::vector<Launch>& launches) {
  Scratch interrupted = std::exchange(scratch, {});
  const auto resume = c10::make_scope_exit([&] { scratch = std::move(interrupted); });
  scratch.rehearsed = &launches;
  try {
    call();
  } catch (const std::exception&) {
    // It may lack memory for a second set of temporaries. Other errors come again in the real call.
  }
}

void compile_side_by_side(Backend& backend, std::span<Step> steps, c10::Device device) {
  const auto would_compile = [&](Step& step) { return backend.would_compile(step, device); };
  if (std::ranges::none_of(steps, would_compile)) return;
  std::vector<Launch> launches;
  for (const Step& step : steps) launches.push_back(step.launch);
  Sequence* sequence = scratch.sequence;
  if (sequence && !std::exchange(sequence->is_rehearsed, true)) rehearse(sequence->call, launches);
  backend.compile(launches, device);
}

}  // namespace

Bindings& Backend::start(const void* planner, const Target& target) {
  Bindings& bindings = scratch.bindings;
  bindings.reset(planner, target);
  return bindings;
}

void Backend::run_plan(c10::function_ref<void(std::vector<Launch>&)> make_plan,
                       c10::Device device) {
  auto& [plans, bindings, parameters, tags, sequence, rehearsed] = scratch;
  const std::span<Step> steps = plans.find(bindings.key(), make_plan);
  if (rehearsed) {
    for (const Step& step : steps) rehearsed->push_back(step.launch);
    return;
  }
  if (sequence || steps.size() > 1) compile_side_by_side(*this, steps, device);
  for (Step& step : steps) {
    c10::DataPtr workspace;
    if (step.launch.workspace_bytes > 0 && !device.is_meta()) {
      const DeviceScope scope(device);
      workspace = allocator_for(device)->allocate(step.launch.workspace_bytes);
      bindings.values[kRendezvousSlot] = reinterpret_cast<uintptr_t>(workspace.get());
      // One bit of the tag is always set, since a wiped counter is zero.
      bindings.values[kRendezvousSlot + 1] = (tags() | (kMaxSplits + 1)) & ~uint64_t(kMaxSplits);
    }
    bindings.bind(step.launch, parameters);
    run(step, {device, parameters.data(), bindings});
  }
}

void compiling_together(c10::function_ref<void()> call) {
  Sequence*& current = scratch.sequence;
  if (current) return call();
  Sequence sequence = {call};
  current = &sequence;
  const auto leave = c10::make_scope_exit([&] { current = nullptr; });
  call();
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
