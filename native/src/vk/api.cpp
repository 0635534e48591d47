#include "vk/api.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/system.h"

namespace vkd {

void check(const char* function, VkResult result) {
  switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY:
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
    case VK_ERROR_OUT_OF_POOL_MEMORY:
    case VK_ERROR_MEMORY_MAP_FAILED:
    case VK_ERROR_TOO_MANY_OBJECTS: fail(VKD_ERROR_OUT_OF_MEMORY, function, " ran out of memory.");
    case VK_ERROR_DEVICE_LOST: fail(VKD_ERROR_DEVICE_LOST, function, " found the device lost.");
    case VK_ERROR_INCOMPATIBLE_DRIVER:
      fail(VKD_ERROR_DEVICE, "No working Vulkan driver was found. Install your GPU's.");
    default:
      if (result < 0) fail(VKD_ERROR_DEVICE, function, " failed with VkResult ", +result, ".");
  }
}

GlobalApi::GlobalApi() {
  const std::string chosen = environment("VKDELEGATE_LOADER");
  const auto names = chosen.empty() ? vulkan_loader_names() : std::vector{chosen};
  for (const std::string& name : names) {
    const AnyFunction found = load_function(name, "vkGetInstanceProcAddr");
    if (!found) continue;
    lookup = reinterpret_cast<PFN_vkGetInstanceProcAddr>(found);
    vkCreateInstance.load(lookup, nullptr);
    vkEnumerateInstanceExtensionProperties.load(lookup, nullptr);
    return;
  }
  fail(VKD_ERROR_DEVICE, "No Vulkan loader was found as ", joined(names, " or "),
       ". Install one with your GPU's driver, or give its path in VKDELEGATE_LOADER.");
}

void InstanceApi::load(PFN_vkGetInstanceProcAddr lookup, VkInstance instance) {
#define VKD_LOAD(name) name.load(lookup, instance);
  VKD_INSTANCE_FUNCTIONS(VKD_LOAD)
#undef VKD_LOAD
}

void DeviceApi::load(PFN_vkGetDeviceProcAddr lookup, VkDevice device) {
#define VKD_LOAD(name) name.load(lookup, device);
  VKD_DEVICE_FUNCTIONS(VKD_LOAD)
#undef VKD_LOAD
}

bool has_extension(const std::vector<VkExtensionProperties>& offered, const char* name) {
  return std::any_of(offered.begin(), offered.end(), [&](const VkExtensionProperties& each) {
    return std::strcmp(each.extensionName, name) == 0;
  });
}

}  // namespace vkd
