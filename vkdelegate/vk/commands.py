"""Command buffers that are recorded once and run any number of times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from vkdelegate.errors import DeviceError
from vkdelegate.format.executable import Dispatch, Stage
from vkdelegate.vk.api import NULL, Handle, call, ffi, lib, vk
from vkdelegate.vk.context import Owned, Submission
from vkdelegate.vk.device import Device
from vkdelegate.vk.memory import Allocation
from vkdelegate.vk.pacing import Pace
from vkdelegate.vk.pipelines import Pipeline

_COMPUTE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_TRANSFER = vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_SHADER_ACCESS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
_TRANSFER_ACCESS = vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_BETWEEN_STAGES = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT, dstAccessMask=_SHADER_ACCESS
)
_AT_THE_END = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT,
    dstAccessMask=_SHADER_ACCESS | _TRANSFER_ACCESS | vk.VK_ACCESS_HOST_READ_BIT,
)


class Bindable(Protocol):
    """Memory that a dispatch can use."""

    buffer: Handle
    offset: int


class Commands:
    """One submission. What it writes is visible to the host and to every later submission."""

    def __init__(self, device: Device) -> None:
        device.check()
        self._device, self._context = device, device.context
        owned = Owned(device.context)
        self._own, self.close = owned.create, owned.close
        self._pipelines: list[Pipeline] = []  # they must outlive the recording
        self._timestamps: Handle = None
        self._timestamp_count = 0
        pool = self._own(
            "CommandPool", vk.VkCommandPoolCreateInfo(queueFamilyIndex=device.physical.queue_family)
        )
        fence = ffi.new("VkFence*", self._own("Fence", vk.VkFenceCreateInfo()))
        buffers = ffi.new("VkCommandBuffer*")
        info = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        call("vkAllocateCommandBuffers", self._context.handle, ffi.addressof(info), buffers)
        self._buffer = buffers[0]
        self._submit_info = vk.VkSubmitInfo(pCommandBuffers=[self._buffer])
        self.submission = Submission(ffi.addressof(self._submit_info), fence, Pace())
        begin = vk.VkCommandBufferBeginInfo()
        call("vkBeginCommandBuffer", self._buffer, ffi.addressof(begin))

    def copy(
        self,
        source: Allocation,
        source_start: int,
        target: Allocation,
        target_start: int,
        size: int,
    ) -> None:
        region = ffi.new(
            "VkBufferCopy*", (source.offset + source_start, target.offset + target_start, size)
        )
        lib.vkCmdCopyBuffer(self._buffer, source.block.buffer, target.block.buffer, 1, region)

    def fill(self, target: Allocation, word: int = 0) -> None:
        lib.vkCmdFillBuffer(self._buffer, target.block.buffer, target.offset, target.size, word)

    def dispatch(
        self,
        stages: Sequence[Stage],
        pipelines: Sequence[Pipeline],
        memory: Sequence[Bindable],
        timed: bool = False,
    ) -> None:
        """Records stages, with a barrier between one and the next."""
        dispatches = [dispatch for stage in stages for dispatch in stage]
        if not dispatches:
            return
        buffer, sets, position = (
            self._buffer,
            self._descriptor_sets(dispatches, pipelines, memory),
            0,
        )
        between, point = ffi.addressof(_BETWEEN_STAGES), vk.VK_PIPELINE_BIND_POINT_COMPUTE
        compute, bound = vk.VK_SHADER_STAGE_COMPUTE_BIT, None
        if timed:
            self._start_timing(len(stages) + 1)
        for index, stage in enumerate(stages):
            if index:
                lib.vkCmdPipelineBarrier(
                    buffer, _COMPUTE, _COMPUTE, 0, 1, between, 0, NULL, 0, NULL
                )
            for number, _, pushed, grid, base, _, _, _ in stage:
                if (pipeline := pipelines[number]) is not bound:
                    lib.vkCmdBindPipeline(buffer, point, pipeline.handle)
                    self._pipelines.append(bound := pipeline)
                lib.vkCmdBindDescriptorSets(
                    buffer, point, pipeline.layout, 0, 1, sets + position, 0, NULL
                )
                lib.vkCmdPushConstants(buffer, pipeline.layout, compute, 0, len(pushed), pushed)
                if any(base):
                    lib.vkCmdDispatchBase(buffer, *base, 0, *grid, 1)
                else:
                    lib.vkCmdDispatch(buffer, *grid, 1)
                position += 1
            if timed:
                lib.vkCmdWriteTimestamp(buffer, _COMPUTE, self._timestamps, index + 1)

    def _descriptor_sets(
        self,
        dispatches: Sequence[Dispatch],
        pipelines: Sequence[Pipeline],
        memory: Sequence[Bindable],
    ) -> Handle:
        spans = [
            (memory[number].buffer, memory[number].offset + offset, size)
            for dispatch in dispatches
            for number, offset, size in dispatch.bindings
        ]
        ranges = ffi.new("VkDescriptorBufferInfo[]", spans)
        used = [pipelines[dispatch.pipeline] for dispatch in dispatches]
        storage = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        sizes = [vk.VkDescriptorPoolSize(storage, len(ranges))]
        pool = self._own(
            "DescriptorPool", vk.VkDescriptorPoolCreateInfo(maxSets=len(used), pPoolSizes=sizes)
        )
        layouts = [pipeline.set_layout for pipeline in used]
        info = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=layouts)
        sets = ffi.new("VkDescriptorSet[]", len(used))
        call("vkAllocateDescriptorSets", self._context.handle, ffi.addressof(info), sets)
        targets = [(sets[at], slot) for at, pipeline in enumerate(used) for slot in pipeline.slots]
        tag = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
        writes = [
            (tag, NULL, *target, 0, 1, storage, NULL, ranges + at)
            for at, target in enumerate(targets)
        ]
        lib.vkUpdateDescriptorSets(
            self._context.handle, len(writes), ffi.new("VkWriteDescriptorSet[]", writes), 0, NULL
        )
        return sets

    def _start_timing(self, count: int) -> None:
        if not self._device.physical.timestamp_bits:
            raise DeviceError(f"{self._device.name} has no timestamps, so it cannot be profiled.")
        info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        self._timestamps, self._timestamp_count = self._own("QueryPool", info), count
        lib.vkCmdResetQueryPool(self._buffer, self._timestamps, 0, count)
        lib.vkCmdWriteTimestamp(self._buffer, _COMPUTE, self._timestamps, 0)

    def finish(self) -> Commands:
        stages, barrier = _COMPUTE | _TRANSFER, ffi.addressof(_AT_THE_END)
        later = stages | vk.VK_PIPELINE_STAGE_HOST_BIT
        lib.vkCmdPipelineBarrier(self._buffer, stages, later, 0, 1, barrier, 0, NULL, 0, NULL)
        call("vkEndCommandBuffer", self._buffer)
        return self

    def run(self) -> None:
        self._context.execute([self.submission])

    def stage_seconds(self) -> list[float]:
        """How long each stage took in the last run of a timed recording."""
        count, physical = self._timestamp_count, self._device.physical
        if not count:
            return []
        ticks = ffi.new("uint64_t[]", count)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        call(
            "vkGetQueryPoolResults",
            self._context.handle,
            self._timestamps,
            0,
            count,
            8 * count,
            ticks,
            8,
            flags,
        )
        wrap, tick = 1 << physical.timestamp_bits, physical.timestamp_nanoseconds * 1e-9
        return [(ticks[at + 1] - ticks[at]) % wrap * tick for at in range(count - 1)]
