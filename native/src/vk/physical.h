// Reads what a physical device offers, and turns on what our shaders may use.
#pragma once

#include <optional>
#include <string>

#include "format/device_report.h"
#include "vk/api.h"

namespace vkd {

struct PhysicalDevice {
  size_t index = 0;
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  DeviceReport report;
  std::vector<VkExtensionProperties> extensions;
  uint32_t queue_family = 0;
  VkPhysicalDeviceMemoryProperties memory{};
  uint32_t most_allocations = 0;
  std::string cache_id;
};

// Nothing for a device that is too old or cannot compute.
std::optional<PhysicalDevice> examine(const InstanceApi& api, VkPhysicalDevice handle,
                                      size_t index);

VkDevice create_device(const InstanceApi& api, const PhysicalDevice& physical);

}  // namespace vkd
