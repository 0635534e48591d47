#include "vk/disk_cache.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>

#include "base/checksum.h"
#include "base/error.h"
#include "base/system.h"

namespace vkd {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMostCacheBytes = 512 << 20;
constexpr uint64_t kSmallestFileBytes = 32 << 10;  // counting each as this bounds their number
constexpr const char* kCacheSuffix = ".native";

// Keeps our most recently used files, up to the size limit.
void prune(const fs::path& folder) {
  std::error_code ignored;
  std::vector<std::pair<fs::file_time_type, fs::path>> files;
  for (fs::directory_iterator each(folder, ignored), end; each != end; each.increment(ignored)) {
    if (each->path().filename().u8string().find(kCacheSuffix) == std::string::npos) continue;
    files.emplace_back(each->last_write_time(ignored), each->path());
  }
  std::sort(files.rbegin(), files.rend());
  uint64_t total = 0;
  for (const auto& [time, path] : files) {
    std::error_code is_gone;
    const uint64_t size = fs::file_size(path, is_gone);
    total += is_gone ? 0 : std::max(size, kSmallestFileBytes);
    if (total > kMostCacheBytes) fs::remove(path, ignored);
  }
}

}  // namespace

std::string choose_cache_folder(const char* chosen) {
  if (chosen) return chosen;
  if (std::string named = environment("VKDELEGATE_CACHE"); !named.empty()) return named;
  const std::string caches = user_cache_folder();
  return caches.empty() ? "" : caches + "/vkdelegate";
}

CacheFile::CacheFile(const std::string& folder, const std::string& device_id, uint64_t identity) {
  if (!folder.empty()) path_ = text(folder, "/pipelines/", device_id, "/", identity, kCacheSuffix);
}

Contents CacheFile::read() const {
  Contents file;
  try {
    file = map_file(path_);
  } catch (const Error&) {
    return {};
  }
  // Drivers are known to crash on damaged cache data, so a checksum follows it.
  uint32_t checksum = 0;
  if (file.bytes.size() < sizeof checksum) return {};
  file.bytes = {file.bytes.data(), file.bytes.size() - sizeof checksum};
  std::memcpy(&checksum, file.bytes.end(), sizeof checksum);
  if (checksum != crc32(file.bytes)) return {};
  std::error_code ignored;
  fs::last_write_time(fs::u8path(path_), fs::file_time_type::clock::now(), ignored);
  return file;
}

void CacheFile::write(Bytes data) const {
  static std::atomic<unsigned> drafts = 0;
  if (path_.empty()) return;
  const fs::path path = fs::u8path(path_);
  const std::string draft = text(path_, ".", process_id(), "-", drafts++);
  const uint32_t checksum = crc32(data);
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  if (write_file(draft, {data, {reinterpret_cast<const uint8_t*>(&checksum), sizeof checksum}})) {
    fs::rename(fs::u8path(draft), path, ignored);
  }
  fs::remove(fs::u8path(draft), ignored);
  prune(path.parent_path());
}

}  // namespace vkd
