// Lets the tests run the planner's launches for CPU tensors, in their emulator.
#include "backend/backend.h"
#include "tensor/errors.h"

namespace singe {
namespace {

struct EmulatedLaunch {
  const char* source;
  const void* parameters = nullptr;
  int64_t blocks = 0, shared_bytes = 0;  // with no blocks, the kernel is only compiled
  const uintptr_t* bounds = nullptr;  // a begin and an end for each range that the kernel may touch
  int64_t ranges = 0, threads = 1;
};

// Returns false if the kernel failed, and then writes why.
using Emulate = bool (*)(const EmulatedLaunch*, char* message, size_t capacity);

struct Emulator final : Backend {
  Emulate emulate;
  Target gpu;

  Target target(c10::Device) const override { return gpu; }

  // It keeps no account of kernels, so the tests rehearse every call that could need it.
  bool would_compile(Step&, c10::Device) override { return true; }

  void compile(std::span<const Launch> launches, c10::Device) override {
    for (const Launch& launch : launches) send(launch, {kernel_source(launch).c_str()});
  }

  void run(Step& step, const Request& request) override {
    const Launch& launch = step.launch;
    const std::vector<uint64_t>& values = request.bindings.values;
    std::vector<uintptr_t> bounds = {values[kRendezvousSlot],
                                     values[kRendezvousSlot] + launch.workspace_bytes};
    for (const auto& [begin, end] : request.bindings.ranges)
      bounds.insert(bounds.end(), {begin, end});
    const std::string source = kernel_source(launch);
    send(launch, {source.c_str(), request.parameters, launch.blocks, launch.shared_bytes,
                  bounds.data(), std::ssize(bounds) / 2, launch.threads});
  }

  void send(const Launch& launch, const EmulatedLaunch& emulated) const {
    char message[4096];
    SINGE_REQUIRE(emulate(&emulated, message, sizeof message), message, "\nin ", launch.variant);
  }
};

}  // namespace

// A null `emulate` gives CPU tensors back to ATen.
extern "C" [[gnu::visibility("default")]] void singe_set_emulator(Emulate emulate, Target gpu) {
  static Emulator& emulator = *new Emulator;
  emulator.emulate = emulate;
  emulator.gpu = gpu;
  set_cpu_backend(emulate ? &emulator : nullptr);
}

}  // namespace singe
