"""Steps made ready to run: fused, linked, scheduled and given memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from vkdelegate.compiler import submissions
from vkdelegate.compiler.checks import as_error, check_dispatch
from vkdelegate.compiler.memory_plan import plan_memory
from vkdelegate.compiler.nodes import DispatchNode
from vkdelegate.compiler.schedule import schedule
from vkdelegate.format.dtypes import DType
from vkdelegate.ir.features import Features
from vkdelegate.ir.fusion import fuse
from vkdelegate.ir.step import POINTWISE, Step
from vkdelegate.ir.tensor import Place, Storage
from vkdelegate.kernels.pointwise import choose_shader

if TYPE_CHECKING:  # only recording needs a Vulkan loader
    from vkdelegate.vk.commands import Commands, Launch
    from vkdelegate.vk.device import Device
    from vkdelegate.vk.memory import Allocation
    from vkdelegate.vk.pipelines import Pipeline

Address = tuple["Allocation", int]


class ComputeGraph:
    """The dispatches for one set of input shapes. It owns no memory, and so is cheap to keep."""

    def __init__(self, features: Features, steps: list[Step]) -> None:
        self._features = features
        self.fault_flag = Storage(DType.INT32, 1, Place.HOST)
        try:
            fused = [
                choose_shader(step, features) if step.shader == POINTWISE else step
                for step in fuse(steps, features)
            ]
            nodes = [DispatchNode(step, features, self.fault_flag) for step in fused]
        except Exception as error:
            raise as_error(error, "the model's graph") from error
        for node in nodes:
            check_dispatch(node, features)
        self.waves = schedule(nodes)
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
        from vkdelegate.vk.commands import Commands

        addresses = {
            storage: (arenas[arena], offset)
            for storage, (arena, offset) in self.memory.places.items()
        }
        addresses.update(others)
        features = self._features
        works = [submissions.work_of(node) for node in self.nodes]
        counts = [1 if timed else submissions.slice_count(work, features) for work in works]
        try:
            pipelines = device.pipelines.get(
                node.pipeline_key._replace(sliced=True) if count > 1 else node.pipeline_key
                for node, count in zip(self.nodes, counts, strict=True)
            )
        except Exception as error:  # a chain's types are checked only when it is linked
            raise as_error(error, "the model's graph") from error
        launches = {}
        for node, pipeline, work, count in zip(self.nodes, pipelines, works, counts, strict=True):
            launch = _launch(node, pipeline, addresses)
            parts = submissions.sliced(launch, count) if count > 1 else (launch,)
            launches[node] = [(part, work / count) for part in parts]
        waves = [[node] for node in self.nodes] if timed else self.waves
        recorded = []
        for share in submissions.split(
            [[part for node in wave for part in launches[node]] for wave in waves], features
        ):
            commands = Commands(device)
            commands.dispatch(share, timed)
            recorded.append(commands.finish())
        return recorded


def _launch(node: DispatchNode, pipeline: Pipeline, addresses: Mapping[Storage, Address]) -> Launch:
    from vkdelegate.vk.commands import Launch

    ranges = []
    for storage, start, end, _ in node.bindings:
        allocation, offset = addresses[storage]
        ranges.append((allocation.block.buffer, allocation.offset + offset + start, end - start))
    return Launch(pipeline, ranges, node.push_bytes, node.grid)
