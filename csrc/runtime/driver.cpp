#include "runtime/driver.h"

#include <memory>

#include "runtime/shared_library.h"
#include "support/memo.h"

namespace singe {
namespace {

// The little of cuda.h that is needed. Its ABI is stable, and without it one build serves CUDA 12,
// CUDA 13 and machines with no CUDA at all.
using Result = int;
enum DeviceAttribute {
  kMultiprocessors = 16,
  kL2Bytes = 38,
  kThreadsPerMultiprocessor = 39,
  kMajor = 75,
  kMinor = 76
};
constexpr Result kNotSupported = 801;
constexpr int kRelaxedCapture = 2;
constexpr int kProgrammaticStreamSerialization = 6;

// The first architectures and drivers that have each feature.
constexpr int kFirstWithOrderedAtomics = 70, kFirstWithOverlap = 90;
constexpr int kDriverWithLargeParameters = 12010, kDriverWithOverlapInGraphs = 12030;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Driver {
  SharedLibrary library{"the CUDA driver", {"libcuda.so.1"}};
  SINGE_IMPORT(cuInit, Result(unsigned));
  SINGE_IMPORT(cuDriverGetVersion, Result(int*));
  SINGE_IMPORT(cuGetErrorString, Result(Result, const char**));
  SINGE_IMPORT(cuDeviceGetAttribute, Result(int*, DeviceAttribute, int));
  SINGE_IMPORT(cuDevicePrimaryCtxRetain, Result(void**, int));
  SINGE_IMPORT(cuCtxGetDevice, Result(int*));
  SINGE_IMPORT(cuCtxPushCurrent_v2, Result(void*));
  SINGE_IMPORT(cuCtxPopCurrent_v2, Result(void**));
  SINGE_IMPORT(cuThreadExchangeStreamCaptureMode, Result(int*));
  SINGE_IMPORT(cuLibraryLoadData,
               Result(void**, const void*, void*, void*, unsigned, void*, void*, unsigned));
  SINGE_IMPORT(cuLibraryUnload, Result(void*));
  SINGE_IMPORT(cuLibraryGetKernel, Result(KernelHandle*, void*, const char*));
  SINGE_IMPORT(cuKernelGetFunction, Result(void**, KernelHandle));
  SINGE_IMPORT(cuLaunchKernelEx, Result(const LaunchConfig*, KernelHandle, void**, void**));

  int version = 0;  // 12010 for CUDA 12.1

  Driver() { cuDriverGetVersion(&version); }
};

const Driver& driver() {
  static const Driver& loaded = *new Driver;
  return loaded;
}

void check(Result result, const char* doing) {
  if (result == 0) return;
  const char* cause = nullptr;
  driver().cuGetErrorString(result, &cause);
  std::string message = std::string("CUDA error while ") + doing + ": " +
                        (cause ? cause : "unknown") + " (" + std::to_string(result) + ")";
  if (result == kNotSupported && driver().version < kDriverWithLargeParameters) {
    message += ". A call with many inputs or dims needs driver 530 or later";
  }
  throw std::runtime_error(message);
}

// A new thread may have no context yet. One that is already on the device is left alone, be it
// foreign or green, since torch's own kernels would run in it too.
class ContextScope {
 public:
  explicit ContextScope(const Gpu& gpu) {
    int current;
    pushed_ = driver().cuCtxGetDevice(&current) != 0 || current != gpu.ordinal;
    if (pushed_) check(driver().cuCtxPushCurrent_v2(gpu.primary_context), "entering a context");
  }
  ~ContextScope() {
    void* context;
    if (pushed_) driver().cuCtxPopCurrent_v2(&context);
  }

 private:
  bool pushed_;
};

// Loading may allocate, which a capture in progress would otherwise take for a mistake.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

Gpu query_gpu(int ordinal) {
  check(driver().cuInit(0), "starting the driver");
  const auto attribute = [&](DeviceAttribute which) {
    int value;
    check(driver().cuDeviceGetAttribute(&value, which, ordinal), "querying the GPU");
    return value;
  };
  const int architecture = attribute(kMajor) * 10 + attribute(kMinor);
  if (architecture < kFirstWithOrderedAtomics) {
    throw std::runtime_error("expected a GPU of sm_" + std::to_string(kFirstWithOrderedAtomics) +
                             " or later, but cuda:" + std::to_string(ordinal) + " is sm_" +
                             std::to_string(architecture));
  }
  const bool overlaps =
      architecture >= kFirstWithOverlap && driver().version >= kDriverWithOverlapInGraphs;
  Gpu gpu = {ordinal,
             architecture,
             attribute(kMultiprocessors),
             attribute(kL2Bytes),
             attribute(kThreadsPerMultiprocessor),
             overlaps,
             nullptr};
  check(driver().cuDevicePrimaryCtxRetain(&gpu.primary_context, ordinal), "retaining a context");
  return gpu;
}

}  // namespace

const Gpu& gpu_at(int ordinal) {
  static auto& gpus = *new Memo<int, Gpu>;
  return gpus.get(ordinal, [&] { return query_gpu(ordinal); });
}

KernelHandle load_kernel(const Gpu& gpu, const std::string& image, const std::string& name) {
  const ContextScope context(gpu);
  const RelaxedCapture relaxed;
  void *library, *function;
  KernelHandle kernel;
  check(
      driver().cuLibraryLoadData(&library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0),
      "loading a kernel");
  // Loading into the context can run out of memory, and the next call then starts over.
  std::unique_ptr<void, Result (*)(void*)> unload_on_error(library, driver().cuLibraryUnload);
  check(driver().cuLibraryGetKernel(&kernel, library, name.c_str()), "finding a kernel");
  check(driver().cuKernelGetFunction(&function, kernel), "loading a kernel");
  unload_on_error.release();
  return kernel;
}

void launch_kernel(const Gpu& gpu, KernelHandle kernel, Grid grid, void* stream, void* parameters) {
  const ContextScope context(gpu);
  LaunchAttribute overlap = {kProgrammaticStreamSerialization, {1}};
  const LaunchConfig config = {
      {grid.blocks, 1, 1},  {grid.threads, 1, 1}, grid.shared_bytes, stream, &overlap,
      gpu.overlaps_launches};
  check(driver().cuLaunchKernelEx(&config, kernel, &parameters, nullptr), "launching a kernel");
}

}  // namespace singe
