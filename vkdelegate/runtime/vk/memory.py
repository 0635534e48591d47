"""Suballocates ranges of a few large buffers."""

from __future__ import annotations

import bisect
import threading
from collections import deque
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from vkdelegate.errors import OutOfMemoryError
from vkdelegate.ir.tensor import BINDING_ALIGNMENT, round_up
from vkdelegate.runtime.vk.api import NULL, Handle, call, create, ffi, lib, vk
from vkdelegate.runtime.vk.physical import PhysicalDevice

_DEVICE_BLOCK_BYTES = 64 << 20
_HOST_BLOCK_BYTES = 8 << 20
_SPARE_BLOCKS = 3  # empty blocks kept, since loops free and allocate the same sizes over and over

_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_VISIBLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
_COHERENT = vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_HOST_CHOICES = (_VISIBLE | _CACHED | _COHERENT, _VISIBLE | _CACHED, _VISIBLE)
_DEVICE_CHOICES = (_LOCAL, 0)


class Block:
    """One device allocation with one buffer over all of it."""

    def __init__(
        self, device: Handle, memory_types: tuple[int, ...], size: int, host: bool
    ) -> None:
        self.device, self.size, self.host = device, size, host
        self.gaps = [(0, size)]
        usage = (
            vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        )
        with ExitStack() as undo:
            self.buffer = create("Buffer", device, vk.VkBufferCreateInfo(size=size, usage=usage))
            undo.callback(lib.vkDestroyBuffer, device, self.buffer, NULL)
            needs = ffi.new("VkMemoryRequirements*")
            lib.vkGetBufferMemoryRequirements(device, self.buffer, needs)
            memory_type = next(
                index
                for wanted in (_HOST_CHOICES if host else _DEVICE_CHOICES)
                for index, flags in enumerate(memory_types)
                if needs.memoryTypeBits >> index & 1 and flags & wanted == wanted
            )
            self.coherent = bool(memory_types[memory_type] & _COHERENT)
            info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=memory_type)
            self.memory = create("DeviceMemory", device, info, function="vkAllocateMemory")
            undo.callback(lib.vkFreeMemory, device, self.memory, NULL)
            call("vkBindBufferMemory", device, self.buffer, self.memory, 0)
            if host:
                pointer = ffi.new("void**")
                call("vkMapMemory", device, self.memory, 0, size, 0, pointer)
                self.bytes = np.frombuffer(ffi.buffer(pointer[0], size), np.uint8)
            self.destroy = undo.pop_all().close

    @property
    def empty(self) -> bool:
        return self.gaps == [(0, self.size)]

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self.gaps):
            if end - start >= size:
                self.gaps[index : index + 1] = [(start + size, end)] if end - start > size else []
                return start
        return None

    def give_back(self, start: int, end: int) -> None:
        index = bisect.bisect(self.gaps, (start, end))
        if index < len(self.gaps) and self.gaps[index][0] == end:
            end = self.gaps.pop(index)[1]
        if index and self.gaps[index - 1][1] == start:
            index -= 1
            start = self.gaps.pop(index)[0]
        self.gaps.insert(index, (start, end))


class Allocation:
    """A range of a block. It is given back by `free`, or when it is collected."""

    def __init__(self, allocator: Allocator, block: Block, offset: int, size: int) -> None:
        self._allocator: Allocator | None = allocator
        self.block, self.offset, self.size = block, offset, size

    @property
    def bytes(self) -> NDArray[np.uint8]:
        """The mapped contents of host memory, valid until it is freed."""
        return self.block.bytes[self.offset : self.offset + self.size]

    def flush(self) -> None:
        """Makes the host's writes visible to the device."""
        if not self.block.coherent:
            self._synchronize("vkFlushMappedMemoryRanges")

    def invalidate(self) -> None:
        """Makes the device's writes visible to the host."""
        if not self.block.coherent:
            self._synchronize("vkInvalidateMappedMemoryRanges")

    def _synchronize(self, function: str) -> None:
        span = vk.VkMappedMemoryRange(memory=self.block.memory, offset=self.offset, size=self.size)
        call(function, self.block.device, 1, ffi.addressof(span))

    def free(self) -> None:
        allocator, self._allocator = self._allocator, None
        if allocator is not None:
            allocator.release(self.block, self.offset, self.offset + self.size)

    __del__ = free


class Allocator:
    def __init__(self, device: Handle, physical: PhysicalDevice) -> None:
        self._device, self._physical = device, physical
        self._blocks: list[Block] = []
        self._released: deque[tuple[Block, int, int]] = deque()
        self._lock = threading.Lock()
        self.used_bytes = 0

    def allocate(self, size: int, host: bool = False) -> Allocation:
        # This alignment is also the largest atom size of non-coherent memory.
        size = round_up(max(size, 1), BINDING_ALIGNMENT)
        with self._lock:
            self._reclaim()
            usual = _HOST_BLOCK_BYTES if host else _DEVICE_BLOCK_BYTES
            for block in self._blocks:
                # A small range would keep a huge block alive.
                suitable = block.host == host and block.size <= max(usual, 2 * size)
                if suitable and (offset := block.take(size)) is not None:
                    break
            else:
                block = self._add_block(max(size, usual), host)
                offset = block.take(size) or 0
            self.used_bytes += size
            return Allocation(self, block, offset, size)

    def release(self, block: Block, start: int, end: int) -> None:
        # The collector may call this while the lock is held; the next holder then does the work.
        self._released.append((block, start, end))
        if self._lock.acquire(blocking=False):
            try:
                self._reclaim()
            finally:
                self._lock.release()

    def _reclaim(self) -> None:
        while self._released:
            block, start, end = self._released.popleft()
            block.give_back(start, end)
            self.used_bytes -= end - start
            if block.empty:
                self._drop_empty_blocks(keep=_SPARE_BLOCKS)

    def _drop_empty_blocks(self, keep: int) -> None:
        room = self._physical.memory_bytes // 16
        for block in [block for block in reversed(self._blocks) if block.empty]:
            if keep and block.size <= room:
                keep, room = keep - 1, room - block.size
            else:
                self._blocks.remove(block)
                block.destroy()

    def _add_block(self, size: int, host: bool) -> Block:
        physical = self._physical
        if size <= physical.features.max_allocation_bytes:
            for _ in range(2):
                try:
                    self._blocks.append(Block(self._device, physical.memory_types, size, host))
                    return self._blocks[-1]
                except OutOfMemoryError:
                    self._drop_empty_blocks(keep=0)
        raise OutOfMemoryError(
            f"{physical.name} cannot allocate {size >> 20} MiB of {'host' if host else 'device'} "
            f"memory beside the {self.used_bytes >> 20} MiB in use (it has "
            f"{physical.memory_bytes >> 20} MiB, at most {physical.features.max_allocation_bytes >> 20} "
            "in one piece). Close other models, use smaller inputs, or export with precision='fp16'."
        )
