"""Steps made ready to run: fused, linked, scheduled and given memory."""

from __future__ import annotations

from collections.abc import Sequence

from vkdelegate.compiler.checks import as_error, check_dispatch
from vkdelegate.compiler.delivery import Lowered
from vkdelegate.compiler.folding import fold
from vkdelegate.compiler.fusion import fuse
from vkdelegate.compiler.guarding import guarded
from vkdelegate.compiler.joins import place_parts
from vkdelegate.compiler.memory_plan import plan_memory
from vkdelegate.compiler.nodes import DispatchNode
from vkdelegate.compiler.schedule import schedule
from vkdelegate.format.executable import Rest
from vkdelegate.format.target import Target
from vkdelegate.ir.builder import Work
from vkdelegate.ir.step import POINTWISE
from vkdelegate.kernels.pointwise import choose_shader


class ComputeGraph:
    """The dispatches for one set of input shapes, while they still refer to tensors."""

    def __init__(
        self,
        target: Target,
        work: Work,
        inputs: Sequence[Lowered] = (),
        outputs: Sequence[Lowered] = (),
        rest: Rest | None = None,
        folds: bool = False,
    ) -> None:
        self.rest = rest
        self.target, self.inputs, self.outputs, self.faults = target, inputs, outputs, work.faults
        try:
            fused = [
                choose_shader(step, target) if step.shader == POINTWISE else step
                for step in fuse(place_parts(work.steps, target.features), target)
            ]
            nodes = list(guarded([DispatchNode(step, target) for step in fused], target))
            if folds:
                fold(nodes)
        except Exception as error:
            raise as_error(error, "the model's graph") from error
        for node in nodes:
            check_dispatch(node, target.features)
        self.stages = schedule(nodes, target.tuning)
        self.nodes = [node for stage in self.stages for node in stage]
        self.memory = plan_memory(self.stages, target.features.max_allocation_bytes)
        self.storages = {
            binding.storage: None for node in self.nodes for binding in node.bindings
        }.keys()
