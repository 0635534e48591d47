"""What a driver says of its device. `compiler/targets.py` decides what to believe."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

from vkdelegate.format.target import Features


class Vendor(IntEnum):
    """Values of `vendorID`."""

    AMD = 0x1002
    APPLE = 0x106B
    ARM = 0x13B5
    INTEL = 0x8086
    NVIDIA = 0x10DE
    QUALCOMM = 0x5143


class Driver(IntEnum):
    """Values of `VkDriverId`."""

    NVIDIA = 4
    SWIFTSHADER = 10
    MOLTENVK = 14
    PANVK = 20


@dataclass(frozen=True)
class Subgroups:
    size: int = 0  # what a pipeline gets unasked; 0 if compute shaders cannot shuffle and vote
    # The rest comes with VK_EXT_subgroup_size_control, or Vulkan 1.3.
    smallest: int = 0
    largest: int = 0
    can_require_full: bool = False
    can_require_size: bool = False
    most_per_group: int = 0  # where a size is required


@dataclass(frozen=True)
class DeviceReport:
    name: str = ""
    kind: str = "other"
    vendor: int = 0
    driver: int = 0  # 0 if it does not say
    driver_version: int = 0
    features: Features = field(default_factory=Features)  # as advertised, less the subgroup size
    subgroups: Subgroups = Subgroups()
    cores: int = 0  # 0 if it does not say
    has_fast_mixed_dot: bool = False  # of packed signed and unsigned bytes
