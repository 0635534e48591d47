"""Orders dispatches into stages. Those in one stage are independent, and run without a barrier."""

from __future__ import annotations

from collections import defaultdict

from vkdelegate.compiler.nodes import Binding, DispatchNode
from vkdelegate.format.tuning import Tuning
from vkdelegate.ir.tensor import Storage


def schedule(nodes: list[DispatchNode], tuning: Tuning) -> list[list[DispatchNode]]:
    stages: list[list[DispatchNode]] = []
    accesses: dict[Storage, list[tuple[Binding, int]]] = defaultdict(list)
    writes: dict[Storage, list[tuple[Binding, int]]] = defaultdict(list)
    for node in nodes:
        written = sum(binding.end - binding.start for binding in node.bindings if binding.writes)
        earlier = tuning.most_stages_earlier if written <= tuning.most_moved_bytes else 0
        stage = max(len(stages) - earlier, 0)
        for binding in node.bindings:
            for other, other_stage in (accesses if binding.writes else writes)[binding.storage]:
                if other_stage >= stage and other.start < binding.end and binding.start < other.end:
                    stage = other_stage + 1
        while stage < len(stages) and len(stages[stage]) >= tuning.most_per_stage:
            stage += 1
        if stage == len(stages):
            stages.append([])
        stages[stage].append(node)
        for binding in node.bindings:
            accesses[binding.storage].append((binding, stage))
            if binding.writes:
                writes[binding.storage].append((binding, stage))
    return stages
