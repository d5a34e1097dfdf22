// Loading and launching kernels through the CUDA driver.
#pragma once

#include <cstdint>
#include <string>

namespace singe {

// Belongs to no context: the driver loads it into each that launches it.
using KernelHandle = struct CUkern_st*;

struct Gpu {
  int ordinal;
  int architecture;  // 90 for sm_90
  int multiprocessors;
  int64_t l2_bytes;
  int threads_per_multiprocessor;
  bool overlaps_launches;  // a kernel may be set up while the one before it drains
  void* primary_context;
};

// Throws if the kernels cannot run on it.
const Gpu& gpu_at(int ordinal);

// Safe during a graph capture. The image must outlive the kernel, which is never unloaded.
KernelHandle load_kernel(const Gpu& gpu, const std::string& image, const std::string& name);

struct Grid {
  unsigned blocks, threads, shared_bytes;
};

// Enqueues a kernel whose one parameter is the struct at `parameters`.
void launch_kernel(const Gpu& gpu, KernelHandle kernel, Grid grid, void* stream, void* parameters);

}  // namespace singe
