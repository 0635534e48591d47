#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "base/system.h"

namespace vkd {

Contents map_file(const std::string& path) {
  const auto refuse = [&](const char* reason) {
    const vkd_status status = errno == ENOMEM ? VKD_ERROR_OUT_OF_MEMORY : VKD_ERROR_FORMAT;
    fail(status, "Cannot read ", path, ": ", reason, ".");
  };
  errno = 0;
  int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe would block
  if (file < 0) refuse(std::strerror(errno));
  const std::unique_ptr<int, void (*)(int*)> closer(&file, [](int* each) { close(*each); });

  struct stat status {};
  if (fstat(file, &status) != 0) refuse(std::strerror(errno));
  if (!S_ISREG(status.st_mode)) refuse("it is not a regular file");
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (start == MAP_FAILED) refuse(std::strerror(errno));
  return {{static_cast<const uint8_t*>(start), size},
          std::shared_ptr<void>(start, [size](void* each) { munmap(each, size); })};
}

bool write_file(const std::string& path, std::initializer_list<Bytes> parts) {
  std::FILE* file = std::fopen(path.c_str(), "wb");
  if (!file) return false;
  bool is_whole = true;
  for (const Bytes part : parts) {
    is_whole &= part.empty() || std::fwrite(part.data(), part.size(), 1, file) == 1;
  }
  return std::fclose(file) == 0 && is_whole;
}

std::vector<std::string> vulkan_loader_names() {
#ifdef __APPLE__
  return {"libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib",
          "/usr/local/lib/libvulkan.1.dylib", "libMoltenVK.dylib"};
#else
  return {"libvulkan.so.1", "libvulkan.so"};  // Android has only the second
#endif
}

AnyFunction load_function(const std::string& library, const char* name) {
  void* loaded = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  return loaded ? reinterpret_cast<AnyFunction>(dlsym(loaded, name)) : nullptr;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::string user_cache_folder() {
  if (std::string chosen = environment("XDG_CACHE_HOME"); !chosen.empty()) return chosen;
  const std::string home = environment("HOME");
#ifdef __APPLE__
  return home.empty() ? "" : home + "/Library/Caches";
#else
  return home.empty() ? "" : home + "/.cache";
#endif
}

int process_id() { return getpid(); }

}  // namespace vkd
