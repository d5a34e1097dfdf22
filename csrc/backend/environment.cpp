// The private ops by which the package tells the runtime where things are, and asks what it found.
#include "runtime/compiler.h"
#include "runtime/disk_cache.h"
#include "runtime/kernel_cache.h"
#include "tensor/torch.h"

namespace singe {

TORCH_LIBRARY_FRAGMENT(_singe, library) {
  library.def("set_cache_places", [](const c10::Dict<std::string, std::string>& table) {
    std::vector<CachePlace> places;
    for (const auto& place : table) places.push_back({place.key(), place.value()});
    set_cache_places(std::move(places));
  });
  library.def("set_nvrtc_candidates", set_nvrtc_candidates);
  library.def("describe_nvrtc", describe_nvrtc);
  library.def("kernel_counts", [] {
    return std::tuple(kernel_counts().compiled.load(), kernel_counts().loaded_from_disk.load());
  });
}

}  // namespace singe
