"""Steps made ready to run: fused, linked, scheduled and given memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.features import Features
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
from vkdelegate.runtime.vk.pipelines import Pipeline

Address = tuple[Allocation, int]

# A driver's watchdog resets a device that spends seconds on one submission.
_FLOPS_PER_CORE_AND_SUBMISSION = 4e9


class ComputeGraph:
    """The dispatches for one set of input shapes. It owns no memory, and so is cheap to keep."""

    def __init__(self, features: Features, steps: list[Step]) -> None:
        self._features = features
        self.fault_flag = Storage(DType.INT32, 1, Place.HOST)
        fused = [
            choose_shader(step, features) if step.shader == POINTWISE else step
            for step in fuse(steps, features)
        ]
        self.waves = schedule([DispatchNode(step, features, self.fault_flag) for step in fused])
        self.nodes = [node for wave in self.waves for node in wave]
        self.memory = plan_memory(self.waves, features.max_allocation_bytes)
        self.storages = {
            binding.storage: None for node in self.nodes for binding in node.bindings
        }.keys()

    def record(
        self,
        device: Device,
        arenas: Sequence[Allocation],
        others: Mapping[Storage, Address],
        timed: bool = False,
    ) -> list[Commands]:
        """The submissions that run the graph. With `timed`, each dispatch is a wave of its own."""
        addresses = {
            storage: (arenas[arena], offset)
            for storage, (arena, offset) in self.memory.places.items()
        }
        addresses.update(others)
        pipelines = device.pipelines.get(node.pipeline_key for node in self.nodes)
        launches = {
            node: _launch(node, pipeline, addresses)
            for node, pipeline in zip(self.nodes, pipelines, strict=True)
        }
        submissions = []
        for waves in self._submissions([[node] for node in self.nodes] if timed else self.waves):
            commands = Commands(device)
            commands.dispatch([[launches[node] for node in wave] for wave in waves], timed)
            submissions.append(commands.finish())
        return submissions

    def _submissions(self, waves: list[list[DispatchNode]]) -> Iterator[list[list[DispatchNode]]]:
        budget = self._features.cores * _FLOPS_PER_CORE_AND_SUBMISSION
        start, work = 0, 0
        for index, wave in enumerate(waves):
            work += sum(node.step.flops for node in wave)
            if work > budget or index == len(waves) - 1:
                yield waves[start : index + 1]
                start, work = index + 1, 0


def _launch(node: DispatchNode, pipeline: Pipeline, addresses: Mapping[Storage, Address]) -> Launch:
    ranges = []
    for storage, start, end, _ in node.bindings:
        allocation, offset = addresses[storage]
        ranges.append((allocation.block.buffer, allocation.offset + offset + start, end - start))
    return Launch(pipeline, ranges, node.push_bytes, node.grid)
