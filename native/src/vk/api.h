// The Vulkan functions that we call. None is linked: the loader is found at run time.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <vector>

// clang-format off
#define VKD_INSTANCE_FUNCTIONS(X) \
  X(vkCreateDevice) X(vkDestroyInstance) X(vkEnumerateDeviceExtensionProperties) \
  X(vkEnumeratePhysicalDevices) X(vkGetDeviceProcAddr) \
  X(vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR) X(vkGetPhysicalDeviceFeatures2) \
  X(vkGetPhysicalDeviceMemoryProperties) X(vkGetPhysicalDeviceProperties) \
  X(vkGetPhysicalDeviceProperties2) X(vkGetPhysicalDeviceQueueFamilyProperties)

#define VKD_DEVICE_FUNCTIONS(X) \
  X(vkAllocateCommandBuffers) X(vkAllocateDescriptorSets) X(vkAllocateMemory) \
  X(vkBeginCommandBuffer) X(vkBindBufferMemory) X(vkCmdBindDescriptorSets) X(vkCmdBindPipeline) \
  X(vkCmdCopyBuffer) X(vkCmdDispatch) X(vkCmdDispatchBase) X(vkCmdFillBuffer) \
  X(vkCmdPipelineBarrier) X(vkCmdPushConstants) X(vkCreateBuffer) X(vkCreateCommandPool) \
  X(vkCreateComputePipelines) X(vkCreateDescriptorPool) X(vkCreateDescriptorSetLayout) \
  X(vkCreateFence) X(vkCreatePipelineCache) X(vkCreatePipelineLayout) X(vkCreateShaderModule) \
  X(vkDestroyBuffer) X(vkDestroyCommandPool) X(vkDestroyDescriptorPool) \
  X(vkDestroyDescriptorSetLayout) X(vkDestroyDevice) X(vkDestroyFence) X(vkDestroyPipeline) \
  X(vkDestroyPipelineCache) X(vkDestroyPipelineLayout) X(vkDestroyShaderModule) \
  X(vkEndCommandBuffer) X(vkFlushMappedMemoryRanges) X(vkFreeCommandBuffers) X(vkFreeMemory) \
  X(vkGetBufferMemoryRequirements) X(vkGetDeviceQueue) X(vkGetFenceStatus) \
  X(vkGetPipelineCacheData) X(vkInvalidateMappedMemoryRanges) X(vkMapMemory) X(vkQueueSubmit) \
  X(vkQueueWaitIdle) X(vkResetFences) X(vkUpdateDescriptorSets) X(vkWaitForFences)
// clang-format on

namespace vkd {

// Throws if `result` is a failure.
void check(const char* function, VkResult result);

// A function with its name, for messages.
template <typename Pointer>
struct Function {
  const char* name;
  Pointer pointer = nullptr;

  template <typename Lookup, typename Owner>
  void load(Lookup lookup, Owner owner) {
    pointer = reinterpret_cast<Pointer>(lookup(owner, name));
  }

  template <typename... Arguments>
  auto operator()(Arguments... arguments) const {
    return pointer(arguments...);
  }

  template <typename... Arguments>
  void checked(Arguments... arguments) const {
    check(name, pointer(arguments...));
  }

  // For the functions that first say how many items there are. Each starts as `blank`.
  template <typename Item, typename... Arguments>
  std::vector<Item> list(const Item& blank, Arguments... arguments) const {
    uint32_t count = 0;
    checked(arguments..., &count, nullptr);
    std::vector<Item> items(count, blank);
    checked(arguments..., &count, items.data());
    items.resize(count);
    return items;
  }
};

#define VKD_DECLARE(name) Function<PFN_##name> name{#name};

struct GlobalApi {
  GlobalApi();  // finds the loader

  PFN_vkGetInstanceProcAddr lookup = nullptr;
  VKD_DECLARE(vkCreateInstance)
  VKD_DECLARE(vkEnumerateInstanceExtensionProperties)
};

struct InstanceApi {
  void load(PFN_vkGetInstanceProcAddr lookup, VkInstance instance);

  VKD_INSTANCE_FUNCTIONS(VKD_DECLARE)
};

struct DeviceApi {
  void load(PFN_vkGetDeviceProcAddr lookup, VkDevice device);

  VKD_DEVICE_FUNCTIONS(VKD_DECLARE)
};

#undef VKD_DECLARE

bool has_extension(const std::vector<VkExtensionProperties>& offered, const char* name);

template <typename Items>
uint32_t count_of(const Items& items) {
  return static_cast<uint32_t>(items.size());
}

}  // namespace vkd
