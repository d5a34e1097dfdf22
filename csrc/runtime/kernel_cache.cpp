#include "runtime/kernel_cache.h"

#include <memory>

#include "runtime/compiler.h"
#include "runtime/disk_cache.h"
#include "support/memo.h"

namespace singe {

KernelCounts& kernel_counts() {
  static KernelCounts counts;
  return counts;
}

Kernel& Kernel::find(std::string_view identity) {
  static auto& kernels = *new Memo<std::string, std::unique_ptr<Kernel>>;
  return *kernels.get(identity, [] { return std::make_unique<Kernel>(); });
}

void Kernel::build(const std::string& source, int architecture) {
  const std::lock_guard lock(mutex_);
  if (!image_.empty()) return;
  const std::string key = compiler_identity(architecture) + "\n" + source;
  if (std::optional<std::string> cached = read_cached(key)) {
    image_ = std::move(*cached);
    ++kernel_counts().loaded_from_disk;
  } else {
    image_ = compile(source, architecture);
    ++kernel_counts().compiled;
    write_cached(key, image_);
  }
}

void Kernel::load(const Gpu& gpu, const std::string& source, const std::string& name) {
  build(source, gpu.architecture);
  const std::lock_guard lock(mutex_);
  if (!is_loaded()) handle_.store(load_kernel(gpu, image_, name), std::memory_order_release);
}

}  // namespace singe
