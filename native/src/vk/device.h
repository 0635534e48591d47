// A logical device with its memory, which every model on it shares.
#pragma once

#include <memory>

#include "vk/context.h"
#include "vk/memory.h"

namespace vkd {

struct Device {
  Device(std::shared_ptr<Instance> instance, PhysicalDevice physical)
      : context(std::move(instance), std::move(physical)), memory(context) {}

  Context context;
  Allocator memory;
};

// It lasts as long as someone holds it. A device that was lost is opened anew.
std::shared_ptr<Device> open_device(const char* selector);

}  // namespace vkd
