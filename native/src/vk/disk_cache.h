// Compiled pipelines on disk, beside the Python runtime's. Any trouble with a file is a miss.
#pragma once

#include <string>

#include "base/contents.h"

namespace vkd {

// Null leaves it to the environment. The result is empty if nothing is to be kept.
std::string choose_cache_folder(const char* chosen);

class CacheFile {
 public:
  CacheFile(const std::string& folder, const std::string& device_id, uint64_t identity);

  Contents read() const;
  void write(Bytes data) const;

 private:
  std::string path_;
};

}  // namespace vkd
