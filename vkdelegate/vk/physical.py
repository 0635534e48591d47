"""Reads what a physical device offers, and asks the table of targets what to make of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple

from vkdelegate.compiler.targets import judge
from vkdelegate.format.device_report import DeviceReport, Subgroups
from vkdelegate.format.target import Features, Fragment, Target
from vkdelegate.vk import unified
from vkdelegate.vk.api import NULL, Handle, chained, ffi, lib, listing, text, vk

KINDS = {  # in order of preference
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual",
    vk.VK_PHYSICAL_DEVICE_TYPE_OTHER: "other",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}

# The features that the subgroup and the cooperative-matrix shaders need, by their structs.
SUBGROUP_STRUCT = "VkPhysicalDeviceSubgroupSizeControlFeatures"
SUBGROUP_EXTENSION = "VK_EXT_subgroup_size_control"  # part of Vulkan 1.3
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
HALF_FEATURES = {"VkPhysicalDeviceShaderFloat16Int8Features": ("shaderFloat16",)}
DOT_FEATURES = {"VkPhysicalDeviceShaderIntegerDotProductFeatures": ("shaderIntegerDotProduct",)}
FLOAT_CONTROLS_EXTENSION = "VK_KHR_shader_float_controls"  # part of Vulkan 1.2

# Element indices are 32 bits wide in shaders, and some drivers treat byte offsets as signed.
_LARGEST_BINDING = 1 << 31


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
    family: str
    notes: tuple[str, ...]
    report: DeviceReport = field(repr=False)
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
    types = tuple(
        MemoryType(entry.propertyFlags, entry.heapIndex, heaps[entry.heapIndex].size)
        for entry in memory.memoryTypes[0 : memory.memoryTypeCount]
    )
    limits, kind = properties.limits, KINDS.get(properties.deviceType, "other")
    features = _features(instance, handle, limits, version, extensions)
    driver_id, driver = 0, f"{properties.driverVersion:#x}"
    if version >= (1, 2) or "VK_KHR_driver_properties" in extensions:
        driver_id, driver = _driver(handle)
    report = DeviceReport(
        name=text(properties.deviceName),
        kind=kind,
        vendor=properties.vendorID,
        driver=driver_id,
        driver_version=properties.driverVersion,
        features=replace(features, unified_memory=unified.is_unified(kind, types, cached=True)),
        subgroups=_subgroups(handle, version >= (1, 3) or SUBGROUP_EXTENSION in extensions),
        cores=_cores(handle, extensions),
        has_fast_mixed_dot=version >= (1, 3) and _has_fast_mixed_dot(handle),
    )
    return PhysicalDevice(
        index=index,
        name=report.name,
        kind=report.kind,
        driver=driver,
        api_version=f"{version[0]}.{version[1]}.{properties.apiVersion & 0xFFF}",
        memory_bytes=max(
            heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT
        ),
        **judge(report)._asdict(),
        report=report,
        handle=handle,
        extensions=extensions,
        queue_family=family,
        memory_types=types,
        most_allocations=limits.maxMemoryAllocationCount,
        cache_id=f"{properties.vendorID:x}-{properties.deviceID:x}-{properties.driverVersion:x}-"
        + bytes(properties.pipelineCacheUUID).hex(),
        timestamp_bits=families[family].timestampValidBits,
        timestamp_nanoseconds=limits.timestampPeriod,
    )


def _features(
    instance: Handle,
    handle: Handle,
    limits: Any,
    version: tuple[int, int],
    extensions: frozenset[str],
) -> Features:
    cooperative = version >= (1, 3) and COOPERATIVE_EXTENSION in extensions
    fragment = _fragment(instance, handle, int8=False) if cooperative else None
    largest = _properties(handle, "VkPhysicalDeviceMaintenance3Properties").maxMemoryAllocationSize
    if version >= (1, 3):
        buffers = _properties(handle, "VkPhysicalDeviceMaintenance4Properties")
        largest = min(largest, buffers.maxBufferSize)
    return Features(
        max_invocations=min(
            limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]
        ),
        max_shared_bytes=limits.maxComputeSharedMemorySize,
        max_groups=min(limits.maxComputeWorkGroupCount[0:2]),
        max_buffers=min(
            limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers
        ),
        max_binding_bytes=min(limits.maxStorageBufferRange, _LARGEST_BINDING),
        max_allocation_bytes=largest,
        fragment=fragment,
        fragment_conversions=_converts(fragment, handle, extensions),
        int8_fragment=_fragment(instance, handle, int8=True) if cooperative else None,
        half_arithmetic=version >= (1, 2) and _supports(handle, HALF_FEATURES),
        packed_dot=version >= (1, 3) and _supports(handle, DOT_FEATURES),
        float_controls=(version >= (1, 2) or FLOAT_CONTROLS_EXTENSION in extensions)
        and _can_preserve_infinities(handle),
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


def _driver(handle: Handle) -> tuple[int, str]:
    driver = _properties(handle, "VkPhysicalDeviceDriverProperties")
    return driver.driverID, f"{text(driver.driverName)} {text(driver.driverInfo)}".strip()


def _can_preserve_infinities(handle: Handle) -> bool:
    controls = _properties(handle, "VkPhysicalDeviceFloatControlsProperties")
    return bool(controls.shaderSignedZeroInfNanPreserveFloat32)


def _has_fast_mixed_dot(handle: Handle) -> bool:
    dots = _properties(handle, "VkPhysicalDeviceShaderIntegerDotProductProperties")
    return bool(dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated)


def _subgroups(handle: Handle, has_control: bool) -> Subgroups:
    basic = _properties(handle, "VkPhysicalDeviceSubgroupProperties")
    operations = vk.VK_SUBGROUP_FEATURE_VOTE_BIT | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
    compute = vk.VK_SHADER_STAGE_COMPUTE_BIT
    usable = (
        basic.supportedOperations & operations == operations and basic.supportedStages & compute
    )
    size = basic.subgroupSize if usable else 0
    if not has_control:
        return Subgroups(size)
    control = _properties(handle, "VkPhysicalDeviceSubgroupSizeControlProperties")
    return Subgroups(
        size,
        control.minSubgroupSize,
        control.maxSubgroupSize,
        can_require_full=_supports(handle, {SUBGROUP_STRUCT: ("computeFullSubgroups",)}),
        can_require_size=_supports(handle, {SUBGROUP_STRUCT: ("subgroupSizeControl",)})
        and bool(control.requiredSubgroupSizeStages & compute),
        most_per_group=control.maxComputeWorkgroupSubgroups,
    )


def _fragment(instance: Handle, handle: Handle, int8: bool) -> Fragment | None:
    if not _supports(handle, INT8_COOPERATIVE_FEATURES if int8 else COOPERATIVE_FEATURES):
        return None
    listed = _matrix_products(instance, handle)

    def shapes(operands: int, sums: int) -> list[Fragment]:
        return [
            Fragment(each.MSize, each.NSize, each.KSize)
            for each in listed
            if each.AType == each.BType == operands
            and each.CType == each.ResultType == sums
            and each.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and not each.saturatingAccumulation
        ]

    half = vk.VK_COMPONENT_TYPE_FLOAT16_KHR
    if int8:
        found = shapes(vk.VK_COMPONENT_TYPE_SINT8_KHR, vk.VK_COMPONENT_TYPE_SINT32_KHR)
    else:  # attention converts its sums to float16, and only a listed type may be declared
        narrow = {(s.m, s.n) for s in shapes(half, half)}
        found = [s for s in shapes(half, vk.VK_COMPONENT_TYPE_FLOAT32_KHR) if (s.m, s.n) in narrow]
    depths = (8, 16, 32) if int8 else (8, 16)
    return max(
        (s for s in found if {s.m, s.n} <= {8, 16} and s.k in depths), key=astuple, default=None
    )


def _matrix_products(instance: Handle, handle: Handle) -> list[Any]:
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance, name.encode()))
    tag = vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR
    return listing("VkCooperativeMatrixPropertiesKHR", query, handle, tag=tag)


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
    if "VK_ARM_shader_core_builtins" in extensions:
        arm = _properties(handle, "VkPhysicalDeviceShaderCoreBuiltinsPropertiesARM")
        return int(arm.shaderCoreCount)
    return 0
