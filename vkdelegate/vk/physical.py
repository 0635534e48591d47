"""Reads what a physical device offers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

from vkdelegate.format.target import Features, Fragment, Quirk, Target
from vkdelegate.format.tuning import Tuning
from vkdelegate.vk.api import NULL, Handle, chained, ffi, lib, listing, text, vk

KINDS = {  # in order of preference
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual",
    vk.VK_PHYSICAL_DEVICE_TYPE_OTHER: "other",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}

# The features that the subgroup and the cooperative-matrix shaders need, by their structs.
SUBGROUP_FEATURES = {
    "VkPhysicalDeviceSubgroupSizeControlFeatures": ("subgroupSizeControl", "computeFullSubgroups"),
}
COOPERATIVE_FEATURES = {
    "VkPhysicalDeviceCooperativeMatrixFeaturesKHR": ("cooperativeMatrix",),
    "VkPhysicalDeviceShaderFloat16Int8Features": ("shaderFloat16",),
    "VkPhysicalDevice16BitStorageFeatures": ("storageBuffer16BitAccess",),
    "VkPhysicalDeviceVulkanMemoryModelFeatures": (
        "vulkanMemoryModel",
        "vulkanMemoryModelDeviceScope",
    ),
}
COOPERATIVE_EXTENSION = "VK_KHR_cooperative_matrix"
CONVERSIONS_EXTENSION = "VK_NV_cooperative_matrix2"
SPIRV_1_6_FEATURES = {"VkPhysicalDeviceMaintenance4Features": ("maintenance4",)}  # which it needs
INT8_COOPERATIVE_FEATURES = COOPERATIVE_FEATURES | {
    "VkPhysicalDeviceShaderFloat16Int8Features": ("shaderFloat16", "shaderInt8"),
}
DOT_FEATURES = {"VkPhysicalDeviceShaderIntegerDotProductFeatures": ("shaderIntegerDotProduct",)}

# Element indices are 32 bits wide in shaders, and some drivers treat byte offsets as signed.
_LARGEST_BINDING = 1 << 31
_TYPICAL_CORES = {"discrete": 48, "software": 4}


class MemoryType(NamedTuple):
    flags: int
    heap: int
    heap_bytes: int


class ConversionFeatures:
    """A `VkPhysicalDeviceCooperativeMatrix2FeaturesNV`, which the `vulkan` package lacks."""

    _TAG = 1000593000
    _NEEDED = 2, 3  # reductions and conversions, among the seven flags that follow its header

    def __init__(self, enabled: bool = False) -> None:
        self._memory = ffi.new("VkBaseOutStructure[5]", [{"sType": self._TAG}])
        self.header, self._flags = self._memory[0], ffi.cast("VkBool32*", self._memory + 1)
        for flag in self._NEEDED:
            self._flags[flag] = enabled

    @property
    def enabled(self) -> bool:
        return all(self._flags[flag] for flag in self._NEEDED)


@dataclass(frozen=True)
class PhysicalDevice:
    index: int
    name: str
    kind: str
    driver: str
    api_version: str
    memory_bytes: int
    target: Target
    handle: Handle = field(repr=False)
    extensions: frozenset[str] = field(repr=False)
    queue_family: int = field(repr=False)
    memory_types: tuple[MemoryType, ...] = field(repr=False)
    most_allocations: int = field(repr=False)
    cache_id: str = field(repr=False)
    timestamp_bits: int = field(repr=False)
    timestamp_nanoseconds: float = field(repr=False)


def describe(instance: Handle, handle: Handle, index: int) -> PhysicalDevice | None:
    """None for a device that is too old or cannot compute."""
    properties = ffi.new("VkPhysicalDeviceProperties*")
    lib.vkGetPhysicalDeviceProperties(handle, properties)
    version = (properties.apiVersion >> 22 & 0x7F, properties.apiVersion >> 12 & 0x3FF)
    families = listing(
        "VkQueueFamilyProperties", lib.vkGetPhysicalDeviceQueueFamilyProperties, handle
    )
    family = _queue_family(families)
    if version < (1, 1) or family is None:
        return None

    offered = listing(
        "VkExtensionProperties", lib.vkEnumerateDeviceExtensionProperties, handle, NULL
    )
    extensions = frozenset(text(extension.extensionName) for extension in offered)
    memory = ffi.new("VkPhysicalDeviceMemoryProperties*")
    lib.vkGetPhysicalDeviceMemoryProperties(handle, memory)
    heaps = memory.memoryHeaps[0 : memory.memoryHeapCount]
    kind = KINDS.get(properties.deviceType, "other")
    driver = _driver(handle) if version >= (1, 2) else f"{properties.driverVersion:#x}"
    limits = properties.limits
    subgroup_size, most_subgroups = _subgroups(handle) if version >= (1, 3) else (0, 0)
    invocations = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    cooperative = subgroup_size and COOPERATIVE_EXTENSION in extensions
    fragment = _fragment(instance, handle, int8=False) if cooperative else None
    largest = _properties(handle, "VkPhysicalDeviceMaintenance3Properties").maxMemoryAllocationSize
    if version >= (1, 3):
        buffers = _properties(handle, "VkPhysicalDeviceMaintenance4Properties")
        largest = min(largest, buffers.maxBufferSize)
    features = Features(
        max_invocations=min(invocations, subgroup_size * most_subgroups or invocations),
        max_shared_bytes=limits.maxComputeSharedMemorySize,
        max_groups=min(limits.maxComputeWorkGroupCount[0:2]),
        max_buffers=min(
            limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers
        ),
        max_binding_bytes=min(limits.maxStorageBufferRange, _LARGEST_BINDING),
        max_allocation_bytes=largest,
        subgroup_size=subgroup_size,
        fragment=fragment,
        fragment_conversions=_converts(fragment, handle, extensions),
        int8_fragment=_fragment(instance, handle, int8=True) if cooperative else None,
        packed_dot=version >= (1, 3) and _supports(handle, DOT_FEATURES),
    )
    name, quirks = text(properties.deviceName), set()
    if name.startswith("llvmpipe"):
        quirks.add(Quirk.LOCKSTEP_SUBGROUPS)
    if driver.startswith("NVIDIA "):
        quirks.add(Quirk.PACKS_HALVES_EXACTLY)
    cores = _cores(handle, extensions) or _TYPICAL_CORES.get(kind, Tuning.cores)
    return PhysicalDevice(
        index=index,
        name=name,
        kind=kind,
        driver=driver,
        api_version=f"{version[0]}.{version[1]}.{properties.apiVersion & 0xFFF}",
        memory_bytes=max(
            heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT
        ),
        target=Target(name, features, frozenset(quirks), Tuning(cores=cores)),
        handle=handle,
        extensions=extensions,
        queue_family=family,
        memory_types=tuple(
            MemoryType(entry.propertyFlags, entry.heapIndex, heaps[entry.heapIndex].size)
            for entry in memory.memoryTypes[0 : memory.memoryTypeCount]
        ),
        most_allocations=limits.maxMemoryAllocationCount,
        cache_id=f"{properties.vendorID:x}-{properties.deviceID:x}-{properties.driverVersion:x}-"
        + bytes(properties.pipelineCacheUUID).hex(),
        timestamp_bits=families[family].timestampValidBits,
        timestamp_nanoseconds=limits.timestampPeriod,
    )


def _queue_family(families: Sequence[Any]) -> int | None:
    """One without graphics if possible: on the others, NVIDIA keeps back most shared memory."""
    ranked = [
        (not family.timestampValidBits, family.queueFlags & vk.VK_QUEUE_GRAPHICS_BIT, index)
        for index, family in enumerate(families)
        if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT
    ]
    return min(ranked)[-1] if ranked else None


def _properties(handle: Handle, struct: str) -> Any:
    head, wanted = vk.VkPhysicalDeviceProperties2(), getattr(vk, struct)()
    lib.vkGetPhysicalDeviceProperties2(handle, chained(head, wanted))
    return wanted


def _supports(handle: Handle, needed: dict[str, Any]) -> bool:
    head, structs = vk.VkPhysicalDeviceFeatures2(), [getattr(vk, name)() for name in needed]
    lib.vkGetPhysicalDeviceFeatures2(handle, chained(head, *structs))
    pairs = zip(structs, needed.values(), strict=True)
    return all(getattr(struct, name) for struct, names in pairs for name in names)


def _converts(fragment: Fragment | None, handle: Handle, extensions: frozenset[str]) -> bool:
    if not fragment or fragment.n != fragment.k or CONVERSIONS_EXTENSION not in extensions:
        return False
    head, offered = vk.VkPhysicalDeviceFeatures2(), ConversionFeatures()
    lib.vkGetPhysicalDeviceFeatures2(handle, chained(head, offered.header))
    return offered.enabled


def _driver(handle: Handle) -> str:
    driver = _properties(handle, "VkPhysicalDeviceDriverProperties")
    return f"{text(driver.driverName)} {text(driver.driverInfo)}".strip()


def _subgroups(handle: Handle) -> tuple[int, int]:
    """The subgroup size to require and how many fit in a workgroup, or zeros."""
    subgroups = _properties(handle, "VkPhysicalDeviceSubgroupProperties")
    control = _properties(handle, "VkPhysicalDeviceSubgroupSizeControlProperties")
    operations = vk.VK_SUBGROUP_FEATURE_VOTE_BIT | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
    usable = (
        _supports(handle, SUBGROUP_FEATURES)
        and subgroups.supportedOperations & operations == operations
        and subgroups.supportedStages
        & control.requiredSubgroupSizeStages
        & vk.VK_SHADER_STAGE_COMPUTE_BIT
    )
    size = min(max(32, control.minSubgroupSize), control.maxSubgroupSize)
    most = control.maxComputeWorkgroupSubgroups
    return (size, most) if usable and size * most >= Features.max_invocations else (0, 0)


def _fragment(instance: Handle, handle: Handle, int8: bool) -> Fragment | None:
    if not _supports(handle, INT8_COOPERATIVE_FEATURES if int8 else COOPERATIVE_FEATURES):
        return None
    operands = vk.VK_COMPONENT_TYPE_SINT8_KHR if int8 else vk.VK_COMPONENT_TYPE_FLOAT16_KHR
    sums = vk.VK_COMPONENT_TYPE_SINT32_KHR if int8 else vk.VK_COMPONENT_TYPE_FLOAT32_KHR
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance, name.encode()))
    tag = vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR
    shapes = [
        Fragment(shape.MSize, shape.NSize, shape.KSize)
        for shape in listing("VkCooperativeMatrixPropertiesKHR", query, handle, tag=tag)
        if shape.AType == shape.BType == operands
        and shape.CType == shape.ResultType == sums
        and shape.scope == vk.VK_SCOPE_SUBGROUP_KHR
        and not shape.saturatingAccumulation
    ]
    depths = (8, 16, 32) if int8 else (8, 16)
    return max(
        (s for s in shapes if {s.m, s.n} <= {8, 16} and s.k in depths), key=astuple, default=None
    )


def _cores(handle: Handle, extensions: frozenset[str]) -> int:
    if "VK_NV_shader_sm_builtins" in extensions:
        return int(
            _properties(handle, "VkPhysicalDeviceShaderSMBuiltinsPropertiesNV").shaderSMCount
        )
    if "VK_AMD_shader_core_properties" in extensions:
        amd = _properties(handle, "VkPhysicalDeviceShaderCorePropertiesAMD")
        return int(
            amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray
        )
    return 0
