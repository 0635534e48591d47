"""Suballocates ranges of a few large buffers."""

from __future__ import annotations

import bisect
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from vkdelegate.errors import OutOfMemoryError
from vkdelegate.ir.tensor import BINDING_ALIGNMENT, ceil_div, round_up
from vkdelegate.vk import unified
from vkdelegate.vk.api import call, ffi, lib, vk
from vkdelegate.vk.context import Context, Owned
from vkdelegate.vk.physical import PhysicalDevice

_DEVICE_BLOCK_BYTES = 64 << 20
_HOST_BLOCK_BYTES = 8 << 20
_SPARE_BLOCKS = 3  # empty blocks kept, since loops free and allocate the same sizes over and over

_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_VISIBLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
_COHERENT = vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_HOST_CHOICES = (_VISIBLE | _CACHED | _COHERENT, _VISIBLE | _CACHED, _VISIBLE)
_PLAIN = _LOCAL | _VISIBLE | _COHERENT | _CACHED  # any other kind of memory needs a feature
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)


def _memory_types(physical: PhysicalDevice, allowed: int, size: int, host: bool) -> list[int]:
    """The best type of each heap that could serve, in order of preference."""
    # An integrated GPU's "local" heap may be a small part of memory that is all equally near.
    on_device: tuple[int, ...] = (_LOCAL,) if physical.kind == "discrete" else (_LOCAL, 0)
    if unified.is_unified(physical.kind, physical.memory_types):
        on_device = (_LOCAL | _VISIBLE, *on_device)
    best: dict[int, int] = {}
    for wanted in _HOST_CHOICES if host else on_device:
        for index, (flags, heap, heap_bytes) in enumerate(physical.memory_types):
            suits = flags & wanted == wanted and not flags & ~_PLAIN and size <= heap_bytes
            if suits and allowed >> index & 1:
                best.setdefault(heap, index)
    return list(best.values())


class Block:
    """One device allocation with one buffer over all of it."""

    def __init__(self, context: Context, size: int, host: bool) -> None:
        self.device, self.size, self.host = context.handle, size, host
        self.gaps, self.free_bytes = [(0, size)], size
        self.owned = Owned(context)
        try:
            self.buffer = self.owned.create(
                "Buffer", vk.VkBufferCreateInfo(size=size, usage=_USAGE)
            )
            self._allocate(context.physical)
            call("vkBindBufferMemory", self.device, self.buffer, self.memory, 0)
            physical, is_visible = context.physical, bool(self._flags & _VISIBLE)
            is_shared = unified.is_unified(physical.kind, physical.memory_types)
            # Whether the host needs no staging. It reads uncached memory far slower than a GPU.
            self.is_writable = is_shared and is_visible
            self.is_readable = self.is_writable and bool(self._flags & _CACHED)
            # A software device uses its own memory through that address too, so it is checked.
            if host or self.is_writable or (physical.kind == "software" and is_visible):
                self.bytes = self._map()
        except BaseException:
            self.owned.close()
            raise

    def _allocate(self, physical: PhysicalDevice) -> None:
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(self.device, self.buffer, needs)
        for index in _memory_types(physical, needs.memoryTypeBits, needs.size, self.host):
            info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index)
            with suppress(OutOfMemoryError):
                self.memory = self.owned.create("DeviceMemory", info, function="vkAllocateMemory")
                self._flags = physical.memory_types[index].flags
                self.coherent = bool(self._flags & _COHERENT)
                return
        raise OutOfMemoryError(f"No heap of {physical.name} has room.")

    def _map(self) -> NDArray[np.uint8]:
        pointer = ffi.new("void**")
        call("vkMapMemory", self.device, self.memory, 0, self.size, 0, pointer)
        if int(ffi.cast("intptr_t", pointer[0])) in (0, -1):  # lavapipe calls a failed mmap success
            raise OutOfMemoryError("The process has no address space left.")
        return np.frombuffer(ffi.buffer(pointer[0], self.size), np.uint8)

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self.gaps):
            if end - start >= size:
                self.gaps[index : index + 1] = [(start + size, end)] if end - start > size else []
                self.free_bytes -= size
                return start
        return None

    def give_back(self, start: int, end: int) -> None:
        self.free_bytes += end - start
        index = bisect.bisect(self.gaps, (start, end))
        if index < len(self.gaps) and self.gaps[index][0] == end:
            end = self.gaps.pop(index)[1]
        if index and self.gaps[index - 1][1] == start:
            index -= 1
            start = self.gaps.pop(index)[0]
        self.gaps.insert(index, (start, end))


class Allocation:
    """A range of a block. It is given back by `free`, or when it is collected."""

    def __init__(self, allocator: Allocator | None, block: Block, offset: int, size: int) -> None:
        self._allocator = allocator
        self.block, self.buffer, self.offset, self.size = block, block.buffer, offset, size

    @property
    def bytes(self) -> NDArray[np.uint8]:
        """The contents of mapped memory, valid until it is freed."""
        return self.block.bytes[self.offset : self.offset + self.size]

    @property
    def span(self) -> Allocation:
        """The same range, without a hold on it."""
        return Allocation(None, self.block, self.offset, self.size)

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

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # by then modules are emptied, this one too
            self.free()


class Allocator:
    def __init__(self, context: Context) -> None:
        self._context, self._physical = context, context.physical
        self._blocks: list[Block] = []
        self._released: deque[tuple[Block, int, int]] = deque()
        self._lock = threading.Lock()
        self.used_bytes = 0

    def allocate(self, size: int, host: bool = False) -> Allocation:
        # This alignment is also the largest atom size of non-coherent memory.
        size = round_up(max(size, 1), BINDING_ALIGNMENT)
        if self._context.troubled:
            self._context.recover()
        with self._lock:
            self._reclaim()
            usual = _HOST_BLOCK_BYTES if host else _DEVICE_BLOCK_BYTES
            largest = max(usual, 2 * size)  # a small range would keep a huge block alive
            for block in self._blocks:
                suitable = size <= block.free_bytes and block.host == host and block.size <= largest
                if suitable and (offset := block.take(size)) is not None:
                    break
            else:
                block = self._add_block(size, usual, host)
                offset = block.take(size) or 0
            self.used_bytes += size
            return Allocation(self, block, offset, size)

    def allocate_all(self, sizes: Sequence[int], purpose: str) -> list[Allocation]:
        """Device memory of each size, or none at all."""
        made: list[Allocation] = []
        try:
            for size in sizes:
                made.append(self.allocate(size))
        except OutOfMemoryError as error:
            for allocation in made:
                allocation.free()
            with self._lock:
                self._reclaim()
                self._drop_empty_blocks(keep=0)
            raise OutOfMemoryError(f"{purpose} need {_mebibytes(sum(sizes))}. {error}") from None
        return made

    def release(self, block: Block, start: int, end: int) -> None:
        # The collector may call this while the lock is held; the next holder then does the work.
        self._released.append((block, start, end))
        if self._lock.acquire(blocking=False):
            try:
                self._reclaim()
            finally:
                self._lock.release()

    def _reclaim(self) -> None:
        while self._released and self._context.may_release:
            block, start, end = self._released.popleft()
            block.give_back(start, end)
            self.used_bytes -= end - start
            if block.free_bytes == block.size:
                self._drop_empty_blocks(keep=_SPARE_BLOCKS)

    def _drop_empty_blocks(self, keep: int) -> None:
        room = 0 if self._context.loss else self._physical.memory_bytes // 16
        for block in [each for each in reversed(self._blocks) if each.free_bytes == each.size]:
            if keep and block.size <= room:
                keep, room = keep - 1, room - block.size
            else:
                self._blocks.remove(block)
                block.owned.close()

    def _add_block(self, size: int, usual: int, host: bool) -> Block:
        physical = self._physical
        largest = physical.target.features.max_allocation_bytes
        # What a large range leaves of a usual block would mostly go to waste.
        for attempt in (size if size > usual // 2 else usual, size):
            if attempt <= largest and len(self._blocks) < physical.most_allocations:
                with suppress(OutOfMemoryError):
                    self._blocks.append(Block(self._context, attempt, host))
                    return self._blocks[-1]
            self._drop_empty_blocks(keep=0)
        raise OutOfMemoryError(
            f"{physical.name} cannot allocate {_mebibytes(size)} of {'host' if host else 'device'} "
            f"memory beside the {_mebibytes(self.used_bytes)} in use (it has "
            f"{_mebibytes(physical.memory_bytes)}, at most {_mebibytes(largest)} in one piece). "
            "Close other models, use smaller inputs, or export with precision='fp16'."
        )


def _mebibytes(size: int) -> str:
    return f"{ceil_div(size, 1 << 20)} MiB"
