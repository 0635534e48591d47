#include "faulty_loader.h"

#include <dlfcn.h>

#include <string_view>
#include <type_traits>

#include "vk/api.h"

Faults& faults() {
  static Faults shared;
  return shared;
}

namespace {

bool starts_with(std::string_view name, std::string_view prefix) { return name.find(prefix) == 0; }

// How a call changes the number of objects. Descriptor sets go with their pool.
int objects_made_by(std::string_view name) {
  if (starts_with(name, "vkDestroy") || starts_with(name, "vkFree")) return -1;
  return starts_with(name, "vkCreate") || name == "vkAllocateMemory" ||
         name == "vkAllocateCommandBuffers";
}

VkResult injected_into(const char* function) {
  const std::string_view name = function;
  const bool is_wait = name == "vkWaitForFences" || name == "vkGetFenceStatus";
  if (is_wait && faults().hangs) return VK_TIMEOUT;
  if (faults().calls++ != faults().failing) return VK_SUCCESS;
  faults().failed = function;
  const bool can_lose = is_wait || name == "vkQueueSubmit";
  return faults().is_loss && can_lose ? VK_ERROR_DEVICE_LOST : VK_ERROR_OUT_OF_HOST_MEMORY;
}

template <int kNumber, typename Pointer>
struct Hook;

template <int kNumber, typename Result, typename... Arguments>
struct Hook<kNumber, Result (*)(Arguments...)> {
  static inline const char* name;
  static inline Result (*real)(Arguments...);

  static Result call(Arguments... arguments) {
    if constexpr (std::is_same_v<Result, VkResult>) {
      if (const VkResult injected = injected_into(name)) return injected;
      const VkResult result = real(arguments...);
      if (result == VK_SUCCESS) faults().objects += objects_made_by(name);
      faults().submissions += std::string_view(name) == "vkQueueSubmit";
      return result;
    } else {
      faults().objects += objects_made_by(name);
      return real(arguments...);
    }
  }

  static PFN_vkVoidFunction around(const char* function, PFN_vkVoidFunction found) {
    name = function;
    real = reinterpret_cast<decltype(real)>(found);
    return reinterpret_cast<PFN_vkVoidFunction>(call);
  }
};

PFN_vkGetDeviceProcAddr real_device_lookup;
PFN_vkVoidFunction hooked(std::string_view name, PFN_vkVoidFunction found);

PFN_vkVoidFunction device_lookup(VkDevice device, const char* name) {
  return hooked(name, real_device_lookup(device, name));
}

PFN_vkVoidFunction hooked(std::string_view name, PFN_vkVoidFunction found) {
  if (name == "vkGetDeviceProcAddr") {
    real_device_lookup = reinterpret_cast<PFN_vkGetDeviceProcAddr>(found);
    return reinterpret_cast<PFN_vkVoidFunction>(device_lookup);
  }
#define VKD_HOOK(function) \
  if (name == #function) return Hook<__COUNTER__, PFN_##function>::around(#function, found);
  VKD_HOOK(vkCreateInstance)
  VKD_HOOK(vkEnumerateInstanceExtensionProperties)
  VKD_INSTANCE_FUNCTIONS(VKD_HOOK)
  VKD_DEVICE_FUNCTIONS(VKD_HOOK)
  return found;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] PFN_vkVoidFunction vkGetInstanceProcAddr(
    VkInstance instance, const char* name) {
  static const auto real = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
      dlsym(dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL), "vkGetInstanceProcAddr"));
  return hooked(name, real(instance, name));
}
