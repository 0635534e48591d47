"""A logical device: its queue, its memory and its pipelines."""

from __future__ import annotations

import os
import threading
from typing import Any

from vkdelegate.errors import DeviceError
from vkdelegate.format.target import LEVELS
from vkdelegate.vk import host_pages
from vkdelegate.vk import physical as offers
from vkdelegate.vk.api import chained, vk
from vkdelegate.vk.context import Context, release_overdue
from vkdelegate.vk.instance import choose_device
from vkdelegate.vk.memory import Allocator
from vkdelegate.vk.pipelines import Pipelines
from vkdelegate.vk.saved_target import target_for

_open: dict[tuple[int, str], Device] = {}
_open_lock = threading.Lock()


def open_device(selector: int | str | None = None) -> Device:
    """The chosen device, which every model on it shares."""
    level = os.environ.get("VKDELEGATE_FEATURES") or "all"
    if level not in LEVELS:
        raise DeviceError(
            f"VKDELEGATE_FEATURES is {level!r}; set it to one of {', '.join(LEVELS)}."
        )
    physical = choose_device(selector)
    with _open_lock:
        key = (physical.index, level)
        release_overdue()
        if key in _open and _open[key].context.loss:
            del _open[key]  # first, so that its memory is free for the next
        if key not in _open:
            _open[key] = Device(physical, level)
        return _open[key]


class Device:
    def __init__(self, physical: offers.PhysicalDevice, level: str) -> None:
        self.physical = physical
        self.name = physical.name
        self.level = level
        self.target = target_for(physical, level)
        self.imports_pages = level != "baseline" and host_pages.EXTENSION in physical.extensions
        self.context = self._create()
        self.memory = Allocator(self.context)
        self.pipelines = Pipelines(self.context)

    def check(self) -> None:
        """Comes before any use. Raises if the device is lost or belongs to a parent process."""
        if self.context.troubled:
            self.context.recover()

    def _create(self) -> Context:
        features = self.target.features
        needed: dict[str, Any] = {}
        extensions = list(self.physical.extensions & {"VK_KHR_portability_subset"})
        extensions += [host_pages.EXTENSION] * self.imports_pages
        subgroups = self.physical.report.subgroups
        controls = ["computeFullSubgroups"] * subgroups.can_require_full
        controls += ["subgroupSizeControl"] * subgroups.can_require_size
        if features.subgroup_size and controls:
            needed[offers.SUBGROUP_STRUCT] = controls
            extensions += self.physical.extensions & {offers.SUBGROUP_EXTENSION}
        if features.half_arithmetic:
            needed |= offers.HALF_FEATURES
        if features.fragment or features.int8_fragment:
            needed |= offers.COOPERATIVE_FEATURES
            extensions.append(offers.COOPERATIVE_EXTENSION)
        if features.int8_fragment:
            needed |= offers.INT8_COOPERATIVE_FEATURES
        if features.float_controls:
            extensions += self.physical.extensions & {offers.FLOAT_CONTROLS_EXTENSION}
        if features.packed_dot:
            needed |= offers.DOT_FEATURES
        if features.fragment_conversions:
            needed |= offers.SPIRV_1_6_FEATURES
        structs = [getattr(vk, name)(**dict.fromkeys(fields, 1)) for name, fields in needed.items()]
        if features.fragment_conversions:
            conversions = offers.ConversionFeatures(enabled=True)
            structs.append(conversions.header)
            extensions.append(offers.CONVERSIONS_EXTENSION)
        queues = [
            vk.VkDeviceQueueCreateInfo(
                queueFamilyIndex=self.physical.queue_family, pQueuePriorities=[1.0]
            )
        ]
        info = vk.VkDeviceCreateInfo(pQueueCreateInfos=queues, ppEnabledExtensionNames=extensions)
        info.pNext = chained(*structs)
        return Context(self.physical, info)
