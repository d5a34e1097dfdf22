// Kernels by identity: from memory, or else from disk, or else compiled.
#pragma once

#include <atomic>
#include <set>
#include <string>
#include <string_view>

#include "runtime/driver.h"

namespace singe {

class Kernel {
 public:
  // The one kernel of this identity, which need only be unique within the process. Looking it up is
  // cheap: the source is not made until it is needed.
  static Kernel& find(std::string_view identity);

  bool is_loaded() const { return handle_.load(std::memory_order_acquire) != nullptr; }
  KernelHandle handle() const { return handle_.load(std::memory_order_acquire); }

  // Kernels of one source share one compile and one load, which other threads wait for. Different
  // sources compile at once.
  void load(const Gpu& gpu, const std::string& source, const std::string& name);

 private:
  std::atomic<KernelHandle> handle_ = nullptr;
};

// Puts the code of some sources in the caches, side by side. That needs no GPU.
void compile_ahead(const std::set<std::string>& sources, int architecture);

struct KernelCounts {
  std::atomic<int64_t> compiled = 0, loaded_from_disk = 0;
};

KernelCounts& kernel_counts();

}  // namespace singe
