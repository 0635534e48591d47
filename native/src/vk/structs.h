// Makes Vulkan's optional structs with their tags.
#pragma once

#include "vk/api.h"

namespace vkd {

template <typename Struct>
constexpr Struct blank();

#define VKD_TAG(Name, TAG)                                           \
  template <>                                                        \
  constexpr VkPhysicalDevice##Name blank<VkPhysicalDevice##Name>() { \
    return {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##TAG};                \
  }

VKD_TAG(16BitStorageFeatures, 16BIT_STORAGE_FEATURES)
VKD_TAG(CooperativeMatrix2FeaturesNV, COOPERATIVE_MATRIX_2_FEATURES_NV)
VKD_TAG(CooperativeMatrixFeaturesKHR, COOPERATIVE_MATRIX_FEATURES_KHR)
VKD_TAG(DriverProperties, DRIVER_PROPERTIES)
VKD_TAG(FloatControlsProperties, FLOAT_CONTROLS_PROPERTIES)
VKD_TAG(Maintenance3Properties, MAINTENANCE_3_PROPERTIES)
VKD_TAG(Maintenance4Features, MAINTENANCE_4_FEATURES)
VKD_TAG(Maintenance4Properties, MAINTENANCE_4_PROPERTIES)
VKD_TAG(ShaderCoreBuiltinsPropertiesARM, SHADER_CORE_BUILTINS_PROPERTIES_ARM)
VKD_TAG(ShaderCorePropertiesAMD, SHADER_CORE_PROPERTIES_AMD)
VKD_TAG(ShaderFloat16Int8Features, SHADER_FLOAT16_INT8_FEATURES)
VKD_TAG(ShaderIntegerDotProductFeatures, SHADER_INTEGER_DOT_PRODUCT_FEATURES)
VKD_TAG(ShaderIntegerDotProductProperties, SHADER_INTEGER_DOT_PRODUCT_PROPERTIES)
VKD_TAG(ShaderSMBuiltinsPropertiesNV, SHADER_SM_BUILTINS_PROPERTIES_NV)
VKD_TAG(SubgroupProperties, SUBGROUP_PROPERTIES)
VKD_TAG(SubgroupSizeControlFeatures, SUBGROUP_SIZE_CONTROL_FEATURES)
VKD_TAG(SubgroupSizeControlProperties, SUBGROUP_SIZE_CONTROL_PROPERTIES)
VKD_TAG(VulkanMemoryModelFeatures, VULKAN_MEMORY_MODEL_FEATURES)

#undef VKD_TAG

}  // namespace vkd
