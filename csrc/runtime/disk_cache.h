// Compiled kernels on disk. It is only ever a saving: whatever goes wrong is a miss.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace singe {

// $SINGE_CACHE_DIR, or singe-ops in the user's cache folder. Empty if there is neither.
std::filesystem::path cache_root();

std::optional<std::string> read_cached(const std::string& key);
void write_cached(const std::string& key, const std::string& image);

}  // namespace singe
