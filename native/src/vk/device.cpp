#include "vk/device.h"

#include <map>

namespace vkd {

std::shared_ptr<Device> open_device(const char* selector) {
  static std::mutex mutex;
  static std::weak_ptr<Instance> shared_instance;
  static std::map<size_t, std::weak_ptr<Device>> shared_devices;
  const std::lock_guard lock(mutex);

  // In a forked child this throws before the driver is called.
  for (const auto& [index, each] : shared_devices) {
    const auto device = each.lock();
    if (device && !device->context.is_lost()) device->context.check_usable();
  }
  auto instance = shared_instance.lock();
  if (!instance) shared_instance = instance = std::make_shared<Instance>();
  PhysicalDevice physical = instance->choose(selector);
  std::weak_ptr<Device>& shared = shared_devices[physical.index];
  auto device = shared.lock();
  if (!device || device->context.is_lost()) {
    shared = device = std::make_shared<Device>(std::move(instance), std::move(physical));
  }
  return device;
}

}  // namespace vkd
