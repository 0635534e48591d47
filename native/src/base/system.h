// All that differs between operating systems. Paths are UTF-8.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "base/contents.h"

namespace vkd {

Contents map_file(const std::string& path);

// False if that failed, with the reason in `errno`.
bool write_file(const std::string& path, std::initializer_list<Bytes> parts);

// The names under which this system may have its Vulkan loader.
std::vector<std::string> vulkan_loader_names();

// A function of a shared library, which then stays loaded. Null if either is missing.
using AnyFunction = void (*)();
AnyFunction load_function(const std::string& library, const char* name);

// In UTF-8. Empty if the variable is not set.
std::string environment(const char* name);

// Empty for a user who has none.
std::string user_cache_folder();

int process_id();

}  // namespace vkd
