// The Vulkan instance, and the choice among its devices.
#pragma once

#include <atomic>

#include "vk/api.h"
#include "vk/physical.h"

namespace vkd {

class Instance {
 public:
  Instance();
  ~Instance();
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;

  const InstanceApi& api() const { return api_; }

  // The device with this index or with this in its name. Null leaves it to the environment.
  PhysicalDevice choose(const char* selector) const;

  // Keeps it for good: its driver is still at work, or belongs to the parent process.
  void abandon() { is_abandoned_ = true; }

 private:
  InstanceApi api_;
  VkInstance handle_ = VK_NULL_HANDLE;
  std::atomic<bool> is_abandoned_ = false;
};

}  // namespace vkd
