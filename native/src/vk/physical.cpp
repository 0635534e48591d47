#include "vk/physical.h"

#include <algorithm>
#include <array>
#include <cstdio>

#include "base/span.h"
#include "base/text.h"
#include "vk/structs.h"

namespace vkd {
namespace {

// Element indices are 32 bits wide in shaders, and some drivers treat byte offsets as signed.
constexpr uint64_t kLargestBinding = uint64_t{1} << 31;

DeviceKind kind_of(VkPhysicalDeviceType type) {
  switch (type) {
    case VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: return DeviceKind::kDiscrete;
    case VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: return DeviceKind::kIntegrated;
    case VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: return DeviceKind::kVirtual;
    case VK_PHYSICAL_DEVICE_TYPE_CPU: return DeviceKind::kSoftware;
    default: return DeviceKind::kOther;
  }
}

// One without graphics if possible: on the others, NVIDIA keeps back most shared memory.
std::optional<uint32_t> queue_family_of(const InstanceApi& api, VkPhysicalDevice handle) {
  uint32_t count = 0;
  api.vkGetPhysicalDeviceQueueFamilyProperties(handle, &count, nullptr);
  std::vector<VkQueueFamilyProperties> families(count);
  api.vkGetPhysicalDeviceQueueFamilyProperties(handle, &count, families.data());
  std::optional<uint32_t> first;
  for (uint32_t index = 0; index < count; ++index) {
    if (!(families[index].queueFlags & VK_QUEUE_COMPUTE_BIT)) continue;
    if (!(families[index].queueFlags & VK_QUEUE_GRAPHICS_BIT)) return index;
    if (!first) first = index;
  }
  return first;
}

// Whether the host can map the device's largest heap, and cache it too.
bool is_main_heap_cached(const VkPhysicalDeviceMemoryProperties& memory) {
  constexpr VkFlags kWanted =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  std::pair<uint64_t, bool> best{};
  for (const auto [flags, heap] : Span(memory.memoryTypes, memory.memoryTypeCount)) {
    if (!(flags & VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)) continue;
    best = std::max(best, {memory.memoryHeaps[heap].size, (flags & kWanted) == kWanted});
  }
  return best.second;
}

std::string cache_id_of(const VkPhysicalDeviceProperties& basics) {
  const auto hex = [](const char* format, unsigned number) {
    std::array<char, 16> digits{};
    std::snprintf(digits.data(), digits.size(), format, number);
    return std::string(digits.data());
  };
  return hex("%x-", basics.vendorID) + hex("%x-", basics.deviceID) +
         hex("%x-", basics.driverVersion) +
         joined(basics.pipelineCacheUUID, "", [&](uint8_t byte) { return hex("%02x", byte); });
}

class Examiner {
 public:
  Examiner(const InstanceApi& api, const PhysicalDevice& device,
           const VkPhysicalDeviceProperties& basics)
      : api_(api), device_(device), basics_(basics) {}

  DeviceReport report() const {
    DeviceReport report{basics_.deviceName, kind_of(basics_.deviceType), basics_.vendorID};
    if (is(VK_API_VERSION_1_2) || has(VK_KHR_DRIVER_PROPERTIES_EXTENSION_NAME)) {
      report.driver = properties<VkPhysicalDeviceDriverProperties>().driverID;
    }
    report.driver_version = basics_.driverVersion;
    report.features = offered_features();
    report.features.unified_memory =
        is_main_heap_cached(device_.memory) &&
        (report.kind == DeviceKind::kIntegrated || report.kind == DeviceKind::kSoftware);
    report.subgroups = subgroups();
    report.cores = cores();
    report.has_fast_mixed_dot =
        is(VK_API_VERSION_1_3) && properties<VkPhysicalDeviceShaderIntegerDotProductProperties>()
                                      .integerDotProduct4x8BitPackedMixedSignednessAccelerated;
    return report;
  }

 private:
  bool is(uint32_t version) const { return basics_.apiVersion >= version; }
  bool has(const char* extension) const { return has_extension(device_.extensions, extension); }

  template <typename Struct>
  Struct properties() const {
    Struct wanted = blank<Struct>();
    VkPhysicalDeviceProperties2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &wanted};
    api_.vkGetPhysicalDeviceProperties2(device_.handle, &head);
    return wanted;
  }

  template <typename Struct>
  Struct features() const {
    Struct wanted = blank<Struct>();
    VkPhysicalDeviceFeatures2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &wanted};
    api_.vkGetPhysicalDeviceFeatures2(device_.handle, &head);
    return wanted;
  }

  Features offered_features() const {
    const VkPhysicalDeviceLimits& limits = basics_.limits;
    Features offered{
        std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        limits.maxComputeSharedMemorySize,
        std::min(limits.maxComputeWorkGroupCount[0], limits.maxComputeWorkGroupCount[1]),
        std::min(limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers),
        std::min<uint64_t>(limits.maxStorageBufferRange, kLargestBinding),
        properties<VkPhysicalDeviceMaintenance3Properties>().maxMemoryAllocationSize};
    if (is(VK_API_VERSION_1_2) || has(VK_KHR_SHADER_FLOAT_CONTROLS_EXTENSION_NAME)) {
      offered.float_controls = properties<VkPhysicalDeviceFloatControlsProperties>()
                                   .shaderSignedZeroInfNanPreserveFloat32;
    }
    offered.half_arithmetic = is(VK_API_VERSION_1_2) &&
                              features<VkPhysicalDeviceShaderFloat16Int8Features>().shaderFloat16;
    if (!is(VK_API_VERSION_1_3)) return offered;
    offered.max_allocation_bytes =
        std::min<uint64_t>(offered.max_allocation_bytes,
                           properties<VkPhysicalDeviceMaintenance4Properties>().maxBufferSize);
    offered.packed_dot =
        features<VkPhysicalDeviceShaderIntegerDotProductFeatures>().shaderIntegerDotProduct;
    if (has_matrices()) add_fragments(offered);
    return offered;
  }

  bool has_matrices() const {
    const auto model = features<VkPhysicalDeviceVulkanMemoryModelFeatures>();
    return has(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME) && model.vulkanMemoryModel &&
           model.vulkanMemoryModelDeviceScope &&
           features<VkPhysicalDeviceCooperativeMatrixFeaturesKHR>().cooperativeMatrix &&
           features<VkPhysicalDeviceShaderFloat16Int8Features>().shaderFloat16 &&
           features<VkPhysicalDevice16BitStorageFeatures>().storageBuffer16BitAccess;
  }

  void add_fragments(Features& offered) const {
    const auto products = api_.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR.list(
        VkCooperativeMatrixPropertiesKHR{VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR},
        device_.handle);
    const auto shapes = [&](VkComponentTypeKHR operands, VkComponentTypeKHR sums,
                            uint32_t deepest) {
      const auto suits = [](uint32_t size, uint32_t most) {
        return size <= most && (size == 8 || size == 16 || size == 32);
      };
      std::vector<Fragment> found;
      for (const auto& each : products) {
        if (each.AType == operands && each.BType == operands && each.CType == sums &&
            each.ResultType == sums && each.scope == VK_SCOPE_SUBGROUP_KHR &&
            !each.saturatingAccumulation && suits(each.MSize, 16) && suits(each.NSize, 16) &&
            suits(each.KSize, deepest)) {
          found.emplace_back(each.MSize, each.NSize, each.KSize);
        }
      }
      std::sort(found.rbegin(), found.rend());
      return found;
    };
    // Attention converts its sums to float16, and only a listed type may be declared.
    constexpr VkComponentTypeKHR kHalf = VK_COMPONENT_TYPE_FLOAT16_KHR;
    const auto narrow = shapes(kHalf, kHalf, 32);
    for (const Fragment& shape : shapes(kHalf, VK_COMPONENT_TYPE_FLOAT32_KHR, 16)) {
      const auto is_alike = [&](const Fragment& other) {
        return std::get<0>(other) == std::get<0>(shape) && std::get<1>(other) == std::get<1>(shape);
      };
      if (std::any_of(narrow.begin(), narrow.end(), is_alike)) offered.fragments.push_back(shape);
    }
    if (features<VkPhysicalDeviceShaderFloat16Int8Features>().shaderInt8) {
      offered.int8_fragments =
          shapes(VK_COMPONENT_TYPE_SINT8_KHR, VK_COMPONENT_TYPE_SINT32_KHR, 32);
    }
    if (!offered.fragments.empty() && has(VK_NV_COOPERATIVE_MATRIX_2_EXTENSION_NAME)) {
      const auto [m, n, k] = offered.fragments.front();
      const auto more = features<VkPhysicalDeviceCooperativeMatrix2FeaturesNV>();
      offered.fragment_conversions =
          n == k && more.cooperativeMatrixReductions && more.cooperativeMatrixConversions;
    }
  }

  Subgroups subgroups() const {
    constexpr VkFlags kOperations = VK_SUBGROUP_FEATURE_VOTE_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    const auto basic = properties<VkPhysicalDeviceSubgroupProperties>();
    const bool is_usable = (basic.supportedOperations & kOperations) == kOperations &&
                           (basic.supportedStages & VK_SHADER_STAGE_COMPUTE_BIT);
    const uint32_t size = is_usable ? basic.subgroupSize : 0;
    if (!is(VK_API_VERSION_1_3) && !has(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) return {size};
    const auto range = properties<VkPhysicalDeviceSubgroupSizeControlProperties>();
    const auto control = features<VkPhysicalDeviceSubgroupSizeControlFeatures>();
    return {size,
            range.minSubgroupSize,
            range.maxSubgroupSize,
            control.computeFullSubgroups != 0,
            control.subgroupSizeControl &&
                (range.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT),
            range.maxComputeWorkgroupSubgroups};
  }

  uint32_t cores() const {
    if (has(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) {
      return properties<VkPhysicalDeviceShaderSMBuiltinsPropertiesNV>().shaderSMCount;
    }
    if (has(VK_AMD_SHADER_CORE_PROPERTIES_EXTENSION_NAME)) {
      const auto amd = properties<VkPhysicalDeviceShaderCorePropertiesAMD>();
      return amd.shaderEngineCount * amd.shaderArraysPerEngineCount *
             amd.computeUnitsPerShaderArray;
    }
    if (has(VK_ARM_SHADER_CORE_BUILTINS_EXTENSION_NAME)) {
      return properties<VkPhysicalDeviceShaderCoreBuiltinsPropertiesARM>().shaderCoreCount;
    }
    return 0;
  }

  const InstanceApi& api_;
  const PhysicalDevice& device_;
  const VkPhysicalDeviceProperties& basics_;
};

}  // namespace

std::optional<PhysicalDevice> examine(const InstanceApi& api, VkPhysicalDevice handle,
                                      size_t index) {
  VkPhysicalDeviceProperties basics{};
  api.vkGetPhysicalDeviceProperties(handle, &basics);
  const auto family = queue_family_of(api, handle);
  if (basics.apiVersion < VK_API_VERSION_1_1 || !family) return std::nullopt;

  PhysicalDevice device{index, handle};
  device.extensions =
      api.vkEnumerateDeviceExtensionProperties.list(VkExtensionProperties{}, handle, nullptr);
  device.queue_family = *family;
  api.vkGetPhysicalDeviceMemoryProperties(handle, &device.memory);
  device.most_allocations = basics.limits.maxMemoryAllocationCount;
  device.cache_id = cache_id_of(basics);
  device.report = Examiner(api, device, basics).report();
  return device;
}

VkDevice create_device(const InstanceApi& api, const PhysicalDevice& physical) {
  const Features& offered = physical.report.features;
  VkDeviceCreateInfo info{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO};
  const auto enable = [&](auto& features) {
    features.pNext = const_cast<void*>(info.pNext);
    info.pNext = &features;
  };
  std::vector<const char*> extensions;
  for (const char* name : {"VK_KHR_portability_subset", VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME,
                           VK_KHR_SHADER_FLOAT_CONTROLS_EXTENSION_NAME}) {
    if (has_extension(physical.extensions, name)) extensions.push_back(name);
  }

  auto subgroups = blank<VkPhysicalDeviceSubgroupSizeControlFeatures>();
  subgroups.subgroupSizeControl = physical.report.subgroups.can_require_size;
  subgroups.computeFullSubgroups = physical.report.subgroups.can_require_full;
  if (subgroups.subgroupSizeControl || subgroups.computeFullSubgroups) enable(subgroups);

  auto dots = blank<VkPhysicalDeviceShaderIntegerDotProductFeatures>();
  dots.shaderIntegerDotProduct = VK_TRUE;
  if (offered.packed_dot) enable(dots);

  auto narrow_types = blank<VkPhysicalDeviceShaderFloat16Int8Features>();
  narrow_types.shaderFloat16 = VK_TRUE;
  narrow_types.shaderInt8 = !offered.int8_fragments.empty();
  if (offered.half_arithmetic) enable(narrow_types);

  auto matrices = blank<VkPhysicalDeviceCooperativeMatrixFeaturesKHR>();
  auto narrow_storage = blank<VkPhysicalDevice16BitStorageFeatures>();
  auto memory_model = blank<VkPhysicalDeviceVulkanMemoryModelFeatures>();
  if (!offered.fragments.empty() || !offered.int8_fragments.empty()) {
    extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
    matrices.cooperativeMatrix = VK_TRUE;
    narrow_storage.storageBuffer16BitAccess = VK_TRUE;
    memory_model.vulkanMemoryModel = memory_model.vulkanMemoryModelDeviceScope = VK_TRUE;
    enable(matrices);
    enable(narrow_storage);
    enable(memory_model);
  }

  auto conversions = blank<VkPhysicalDeviceCooperativeMatrix2FeaturesNV>();
  auto spirv_1_6 = blank<VkPhysicalDeviceMaintenance4Features>();
  if (offered.fragment_conversions) {
    extensions.push_back(VK_NV_COOPERATIVE_MATRIX_2_EXTENSION_NAME);
    conversions.cooperativeMatrixReductions = conversions.cooperativeMatrixConversions = VK_TRUE;
    spirv_1_6.maintenance4 = VK_TRUE;
    enable(conversions);
    enable(spirv_1_6);
  }

  const float priority = 1;
  VkDeviceQueueCreateInfo queue{VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO};
  queue.queueFamilyIndex = physical.queue_family;
  queue.queueCount = 1;
  queue.pQueuePriorities = &priority;
  info.queueCreateInfoCount = 1;
  info.pQueueCreateInfos = &queue;
  info.enabledExtensionCount = count_of(extensions);
  info.ppEnabledExtensionNames = extensions.data();
  VkDevice device = VK_NULL_HANDLE;
  api.vkCreateDevice.checked(physical.handle, &info, nullptr, &device);
  return device;
}

}  // namespace vkd
