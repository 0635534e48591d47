#include "vk/instance.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/system.h"

namespace vkd {
namespace {

std::string lowered(std::string name) {
  for (char& each : name) each = static_cast<char>(std::tolower(static_cast<unsigned char>(each)));
  return name;
}

bool is_selected(const PhysicalDevice& device, const std::string& wanted) {
  const bool is_number = !wanted.empty() && wanted.find_first_not_of("0123456789") == wanted.npos;
  if (is_number && wanted.size() < 3) return wanted == text(device.index);  // "4090" is in a name
  return lowered(device.report.name).find(lowered(wanted)) != std::string::npos;
}

}  // namespace

Instance::Instance() {
  const GlobalApi global;
  VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO};
  application.pEngineName = "vkdelegate";
  application.apiVersion = VK_API_VERSION_1_3;
  VkInstanceCreateInfo info{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO};
  info.pApplicationInfo = &application;

  const char* portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
  const auto offered =
      global.vkEnumerateInstanceExtensionProperties.list(VkExtensionProperties{}, nullptr);
  if (has_extension(offered, portability)) {
    info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
  }
  global.vkCreateInstance.checked(&info, nullptr, &handle_);
  api_.load(global.lookup, handle_);
}

Instance::~Instance() {
  if (!is_abandoned_) api_.vkDestroyInstance(handle_, nullptr);
}

PhysicalDevice Instance::choose(const char* selector) const {
  const auto handles = api_.vkEnumeratePhysicalDevices.list(VkPhysicalDevice{}, handle_);
  std::vector<PhysicalDevice> devices;
  for (size_t index = 0; index < handles.size(); ++index) {
    if (auto device = examine(api_, handles[index], index)) devices.push_back(std::move(*device));
  }
  if (devices.empty()) {
    fail(VKD_ERROR_DEVICE, "No Vulkan 1.1 device was found. Install your GPU's driver.");
  }

  const std::string wanted = selector ? selector : environment("VKDELEGATE_DEVICE");
  const auto rank = [&](const PhysicalDevice& each) {
    return std::tuple(!is_selected(each, wanted), each.report.kind);
  };
  const auto best = std::min_element(devices.begin(), devices.end(), [&](auto& one, auto& other) {
    return rank(one) < rank(other);
  });
  if (!is_selected(*best, wanted)) {
    const auto label = [](auto& each) { return text(each.index, ": ", each.report.name); };
    fail(VKD_ERROR_DEVICE, "No Vulkan device matches '", wanted,
         "'. Give an index or part of a name (", joined(devices, "; ", label), ").");
  }
  return std::move(*best);
}

}  // namespace vkd
