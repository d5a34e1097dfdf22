// A libcuda that runs nothing, and keeps the documented rules for contexts and captures.
#include "mock.h"

namespace mock {

Driver driver;
thread_local Thread thread;

namespace {

enum Result { kSuccess = 0, kInvalidValue = 1, kInvalidContext = 201, kUnsafeInCapture = 900 };

struct LaunchAttribute {
  int id;
  char padding[4];
  int value;
  char rest_of_value[60];
};

struct LaunchConfig {
  unsigned grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

template <class T>
int answer(T* place, T value) {
  *place = value;
  return kSuccess;
}

// Stands for any call that allocates.
int allocate() {
  if (!driver.is_capturing || thread.capture_mode == kRelaxed) return kSuccess;
  driver.capture_is_broken = true;
  return kUnsafeInCapture;
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return kSuccess; }
int cuDriverGetVersion(int* version) { return answer(version, driver.version); }
int cuGetErrorString(int, const char** text) { return answer(text, "mock error"); }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 16: return answer(value, 132);
    case 38: return answer(value, 50 << 20);
    case 39: return answer(value, 2048);
    case 75: return answer(value, driver.architectures[device] / 10);
    case 76: return answer(value, driver.architectures[device] % 10);
    default: return kInvalidValue;
  }
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  return answer(context, &driver.primary[device]);
}

int cuCtxGetDevice(int* device) {
  return thread.contexts.empty() ? kInvalidContext : answer(device, thread.contexts.back()->device);
}

int cuCtxPushCurrent_v2(const Context* context) {
  thread.contexts.push_back(context);
  return kSuccess;
}

int cuCtxPopCurrent_v2(const Context** context) {
  *context = thread.contexts.back();
  thread.contexts.pop_back();
  return kSuccess;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, thread.capture_mode);
  return kSuccess;
}

int cuLibraryLoadData(const void** library, const void* image, void*, void*, unsigned, void*, void*,
                      unsigned) {
  if (const int result = allocate()) return result;
  ++driver.libraries;
  return answer(library, image);
}

int cuLibraryUnload(const void*) {
  --driver.libraries;
  return kSuccess;
}

int cuLibraryGetKernel(const void** kernel, const void* library, const char*) {
  return answer(kernel, library);
}

int cuKernelGetFunction(const void** function, const void* kernel) {
  if (thread.contexts.empty()) return kInvalidContext;
  if (const int result = allocate()) return result;
  return driver.load_result ? driver.load_result : answer(function, kernel);
}

int cuLaunchKernelEx(const LaunchConfig* config, const void* kernel, void** parameters, void**) {
  if (thread.contexts.empty()) return kInvalidContext;
  if (!kernel) return kInvalidValue;
  const bool overlaps =
      config->attribute_count == 1 && config->attributes->id == 6 && config->attributes->value;
  thread.last_launch = {thread.contexts.back(),
                        config->grid_x * config->grid_y * config->grid_z,
                        config->block_x * config->block_y * config->block_z,
                        config->shared_bytes,
                        config->stream,
                        parameters[0],
                        overlaps};
  return driver.launch_result;
}

}  // extern "C"

}  // namespace mock
