#include "runtime/kernel_cache.h"

#include <future>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/compiler.h"
#include "runtime/disk_cache.h"
#include "support/fork_guard.h"
#include "support/memo.h"

namespace singe {
namespace {

constexpr size_t kMostCompilers = 8;

// The code of one source, which any number of identities may have: programs that differ only
// in their dims have one each.
class Module {
 public:
  static Module& of(const std::string& source, int architecture) {
    static auto& modules = *new Memo<std::pair<int, std::string>, std::unique_ptr<Module>>;
    return *modules.get(std::pair(architecture, source), [] { return std::make_unique<Module>(); });
  }

  void build(const std::string& source, int architecture) {
    const ForkGuard guard;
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

  KernelHandle load(const Gpu& gpu, const std::string& source, const std::string& name) {
    build(source, gpu.architecture);
    const ForkGuard guard;
    const std::lock_guard lock(mutex_);
    if (!handle_) handle_ = load_kernel(gpu, image_, name);
    return handle_;
  }

 private:
  std::mutex mutex_;
  std::string image_;
  KernelHandle handle_ = nullptr;
};

}  // namespace

void compile_ahead(const std::set<std::string>& sources, int architecture) {
  const std::vector<std::string> queue(sources.begin(), sources.end());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t own; (own = next++) < queue.size();)
      Module::of(queue[own], architecture).build(queue[own], architecture);
  };
  // With no policy given, the work is left to this thread if no other can be started.
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min(queue.size(), kMostCompilers))
    helpers.push_back(std::async(work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

KernelCounts& kernel_counts() {
  static KernelCounts counts;
  return counts;
}

Kernel& Kernel::find(std::string_view identity) {
  static auto& kernels = *new Memo<std::string, std::unique_ptr<Kernel>>;
  return *kernels.get(identity, [] { return std::make_unique<Kernel>(); });
}

void Kernel::load(const Gpu& gpu, const std::string& source, const std::string& name) {
  handle_.store(Module::of(source, gpu.architecture).load(gpu, source, name),
                std::memory_order_release);
}

}  // namespace singe
