// Moves bytes to device memory through a staging buffer of bounded size.
#pragma once

#include <optional>

#include "vk/commands.h"
#include "vk/device.h"

namespace vkd {

// The targets hold their bytes once `send` has returned.
class Uploader {
 public:
  Uploader(Device& device, Lane& lane) : device_(device), lane_(lane) {}

  void copy(Bytes bytes, const Allocation& target);
  void clear(const Allocation& target);
  void send();

 private:
  VkCommandBuffer commands();

  Device& device_;
  Lane& lane_;
  Allocation staging_;
  uint64_t used_ = 0;
  std::optional<Commands> commands_;
};

}  // namespace vkd
