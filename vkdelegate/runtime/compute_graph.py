"""Steps made ready to run: fused, linked, scheduled and given memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.fusion import fuse
from vkdelegate.ir.step import POINTWISE, Step
from vkdelegate.ir.tensor import Place, Storage
from vkdelegate.kernels.pointwise import choose_shader
from vkdelegate.runtime.memory_plan import plan_memory
from vkdelegate.runtime.nodes import DispatchNode
from vkdelegate.runtime.schedule import schedule
from vkdelegate.runtime.vk.commands import Commands, Launch
from vkdelegate.runtime.vk.device import Device
from vkdelegate.runtime.vk.memory import Allocation

Address = tuple[Allocation, int]

# A driver's watchdog resets a device that spends seconds on one submission.
_FLOPS_PER_CORE_AND_SUBMISSION = 4e9


class ComputeGraph:
    """The dispatches for one set of input shapes. It owns no memory, and so is cheap to keep."""

    def __init__(self, device: Device, steps: list[Step]) -> None:
        self._device = device
        features = device.features
        self.fault_flag = Storage(DType.INT32, 1, Place.HOST)
        fused = [
            choose_shader(step, features) if step.shader == POINTWISE else step
            for step in fuse(steps, features)
        ]
        self.nodes = [DispatchNode(step, features, self.fault_flag) for step in fused]
        self.waves = schedule(self.nodes)
        self.memory = plan_memory(self.waves, features.max_allocation_bytes)
        self.storages = {
            binding.storage: None for node in self.nodes for binding in node.bindings
        }.keys()
        pipelines = device.pipelines.get(node.pipeline_key for node in self.nodes)
        self._pipelines = dict(zip(self.nodes, pipelines, strict=True))

    def record(
        self, arenas: Sequence[Allocation], others: Mapping[Storage, Address], timed: bool = False
    ) -> list[Commands]:
        """The submissions that run the graph. With `timed`, each dispatch is a wave of its own."""
        addresses = {
            storage: (arenas[arena], offset)
            for storage, (arena, offset) in self.memory.places.items()
        }
        addresses.update(others)
        waves = [[node] for wave in self.waves for node in wave] if timed else self.waves
        submissions = []
        for part in self._submissions(waves):
            commands = Commands(self._device)
            commands.dispatch(
                [[self._launch(node, addresses) for node in wave] for wave in part], timed
            )
            submissions.append(commands.finish())
        return submissions

    def _submissions(self, waves: list[list[DispatchNode]]) -> Iterator[list[list[DispatchNode]]]:
        budget = self._device.features.cores * _FLOPS_PER_CORE_AND_SUBMISSION
        start, work = 0, 0
        for index, wave in enumerate(waves):
            work += sum(node.step.flops for node in wave)
            if work > budget or index == len(waves) - 1:
                yield waves[start : index + 1]
                start, work = index + 1, 0

    def _launch(self, node: DispatchNode, addresses: Mapping[Storage, Address]) -> Launch:
        ranges = []
        for storage, start, end, _ in node.bindings:
            allocation, offset = addresses[storage]
            ranges.append(
                (allocation.block.buffer, allocation.offset + offset + start, end - start)
            )
        return Launch(self._pipelines[node], ranges, node.push_bytes, node.grid)
