#define NOMINMAX 1
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "base/error.h"
#include "base/system.h"

namespace vkd {
namespace {

std::wstring wide(const std::string& path) { return std::filesystem::u8path(path).wstring(); }

}  // namespace

Contents map_file(const std::string& path) {
  const auto refuse = [&] {
    const auto code = static_cast<int>(GetLastError());
    fail(VKD_ERROR_FORMAT, "Cannot read ", path, ": ", std::system_category().message(code), ".");
  };
  using Handle = std::unique_ptr<void, decltype(&CloseHandle)>;
  HANDLE opened = CreateFileW(wide(path).c_str(), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE,
                              nullptr, OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr);
  if (opened == INVALID_HANDLE_VALUE) refuse();
  const Handle file(opened, CloseHandle);

  LARGE_INTEGER size{};
  if (!GetFileSizeEx(opened, &size)) refuse();
  if (size.QuadPart == 0) return {};
  const Handle mapping(CreateFileMappingW(opened, nullptr, PAGE_READONLY, 0, 0, nullptr),
                       CloseHandle);
  const void* start = mapping ? MapViewOfFile(mapping.get(), FILE_MAP_READ, 0, 0, 0) : nullptr;
  if (!start) refuse();
  return {{static_cast<const uint8_t*>(start), static_cast<size_t>(size.QuadPart)},
          std::shared_ptr<const void>(start, UnmapViewOfFile)};
}

bool write_file(const std::string& path, std::initializer_list<Bytes> parts) {
  std::FILE* file = _wfopen(wide(path).c_str(), L"wb");
  if (!file) return false;
  bool is_whole = true;
  for (const Bytes part : parts) {
    is_whole &= part.empty() || std::fwrite(part.data(), part.size(), 1, file) == 1;
  }
  return std::fclose(file) == 0 && is_whole;
}

std::vector<std::string> vulkan_loader_names() { return {"vulkan-1.dll"}; }

AnyFunction load_function(const std::string& library, const char* name) {
  HMODULE loaded = LoadLibraryExW(wide(library).c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  return loaded ? reinterpret_cast<AnyFunction>(GetProcAddress(loaded, name)) : nullptr;
}

std::string environment(const char* name) {
  const wchar_t* value = _wgetenv(wide(name).c_str());
  return value ? std::filesystem::path(value).u8string() : "";
}

std::string user_cache_folder() { return environment("LOCALAPPDATA"); }

int process_id() { return static_cast<int>(GetCurrentProcessId()); }

}  // namespace vkd
