"""A logical device: its queue, its memory and its pipelines."""

from __future__ import annotations

import os
import threading
from time import perf_counter
from typing import Any

from vkdelegate.errors import DeviceError, DeviceLostError
from vkdelegate.ir.features import LEVELS
from vkdelegate.runtime.vk import physical as offers
from vkdelegate.runtime.vk.api import Handle, chained, check, create, ffi, lib, vk
from vkdelegate.runtime.vk.instance import choose_device
from vkdelegate.runtime.vk.memory import Allocator
from vkdelegate.runtime.vk.pipelines import Pipelines

# A blocking wait wakes up to 0.2 ms late, so short work is polled for.
_POLL_SECONDS = 0.005
_BLOCK_NANOSECONDS = 50_000_000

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
        if key not in _open or _open[key].lost:
            _open[key] = Device(physical, level)
        return _open[key]


class Device:
    def __init__(self, physical: offers.PhysicalDevice, level: str) -> None:
        self.physical = physical
        self.name = physical.name
        self.features = physical.features.restricted(level)
        self.lost = False
        self.handle = self._create()
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(self.handle, physical.queue_family, 0, queue)
        self._queue = queue[0]
        self._queue_lock = threading.Lock()
        self.memory = Allocator(self.handle, physical)
        self.pipelines = Pipelines(self.handle, physical.cache_id)

    def _create(self) -> Handle:
        needed: dict[str, Any] = {}
        extensions = list(self.physical.extensions & {"VK_KHR_portability_subset"})
        if self.features.subgroup_size:
            needed |= offers.SUBGROUP_FEATURES
        if self.features.fragment:
            needed |= offers.COOPERATIVE_FEATURES
            extensions.append(offers.COOPERATIVE_EXTENSION)
        structs = [getattr(vk, name)(**dict.fromkeys(fields, 1)) for name, fields in needed.items()]
        queues = [
            vk.VkDeviceQueueCreateInfo(
                queueFamilyIndex=self.physical.queue_family, pQueuePriorities=[1.0]
            )
        ]
        info = vk.VkDeviceCreateInfo(pQueueCreateInfos=queues, ppEnabledExtensionNames=extensions)
        info.pNext = chained(*structs)
        return create("Device", self.physical.handle, info)

    def execute(self, submission: Any, fence: Any) -> None:
        """Submits work and returns once it is done. `fence` points to an unsignalled fence."""
        try:
            with self._queue_lock:
                check("vkQueueSubmit", lib.vkQueueSubmit(self._queue, 1, submission, fence[0]))
            try:
                self._wait(fence)
            except KeyboardInterrupt:
                # The GPU still uses memory that the caller is about to reuse or free.
                self._wait(fence)
                raise
            finally:
                check("vkResetFences", lib.vkResetFences(self.handle, 1, fence))
        except DeviceLostError:
            self.lost = True
            raise

    def _wait(self, fence: Any) -> None:
        status, handle, polled = lib.vkGetFenceStatus, self.handle, fence[0]
        deadline = perf_counter() + (0 if self.physical.kind == "software" else _POLL_SECONDS)
        while (result := status(handle, polled)) > 0 and perf_counter() < deadline:
            pass
        while result > 0:
            result = lib.vkWaitForFences(handle, 1, fence, 1, _BLOCK_NANOSECONDS)
        check("vkWaitForFences", result)
