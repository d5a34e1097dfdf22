// Compiled kernels on disk. It is only ever a saving: whatever goes wrong is a miss.
#pragma once

#include <optional>
#include <string>

namespace singe {

std::optional<std::string> read_cached(const std::string& key);
void write_cached(const std::string& key, const std::string& image);

}  // namespace singe
