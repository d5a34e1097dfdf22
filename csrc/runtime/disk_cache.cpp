#include "runtime/disk_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

namespace singe {
namespace {

namespace fs = std::filesystem;

// About ten thousand kernels.
constexpr uintmax_t kMostBytes = 256 << 20;
constexpr int kWritesBetweenTrims = 256;

std::string hash_of(std::string_view bytes) {
  return std::to_string(std::hash<std::string_view>{}(bytes));
}

// An entry begins with its whole key, so a clash of file names is a miss too.
std::string preamble(const std::string& key, std::string_view image) {
  std::string checksum = hash_of(image);
  checksum.resize(20, ' ');
  return key + checksum;
}

// $SINGE_CACHE_DIR, or singe-ops in the user's cache folder. Empty if there is neither.
fs::path cache_root() {
  const auto folder_in = [](const char* variable) {
    const char* value = std::getenv(variable);
    return fs::path(value ? value : "");
  };
  if (const fs::path chosen = folder_in("SINGE_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path caches = folder_in("XDG_CACHE_HOME"); !caches.empty())
    return caches / "singe-ops";
  const fs::path home = folder_in("HOME");
  return home.empty() ? home : home / ".cache" / "singe-ops";
}

// Its entries are run as code, so a folder that anyone else can write to is not used.
std::optional<fs::path> private_folder() {
  const fs::path root = cache_root();
  if (root.empty()) return std::nullopt;
  const fs::path folder = root / "kernels";
  std::error_code ignored;
  fs::create_directories(root, ignored);
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status;
  if (stat(folder.c_str(), &status) != 0 || status.st_uid != geteuid()) return std::nullopt;
  return status.st_mode & (S_IWGRP | S_IWOTH) ? std::nullopt : std::optional(folder);
}

// Removes the entries used longest ago. Other processes may be doing the same.
void trim(const fs::path& folder) {
  std::error_code error;
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> entries;
  for (fs::directory_iterator at(folder, error); at != fs::directory_iterator();
       at.increment(error)) {
    const uintmax_t size = at->file_size(error);
    if (!error) entries.emplace_back(at->last_write_time(error), size, at->path());
  }
  std::ranges::sort(entries, std::greater());
  uintmax_t kept = 0;
  for (const auto& [used, size, path] : entries) {
    if ((kept += size) > kMostBytes) fs::remove(path, error);
  }
}

}  // namespace

std::optional<std::string> read_cached(const std::string& key) {
  const std::optional<fs::path> folder = private_folder();
  if (!folder) return std::nullopt;
  const fs::path path = *folder / hash_of(key);
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string_view entry = contents.view();
  const std::string_view image = entry.substr(std::min(preamble(key, "").size(), entry.size()));
  if (!entry.starts_with(preamble(key, image))) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return std::string(image);
}

// Written under another name and then renamed, so readers see all of an entry or none.
void write_cached(const std::string& key, const std::string& image) {
  const std::optional<fs::path> folder = private_folder();
  if (!folder) return;
  std::string draft = *folder / "draft-XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  const std::string entry = preamble(key, image) + image;
  const bool written = write(descriptor, entry.data(), entry.size()) == std::ssize(entry);
  close(descriptor);
  if (!written || rename(draft.c_str(), (*folder / hash_of(key)).c_str()) != 0)
    unlink(draft.c_str());

  static std::atomic<int> writes = 0;
  if (writes++ % kWritesBetweenTrims == 0) trim(*folder);
}

}  // namespace singe
