"""Orders dispatches into waves. Those in one wave are independent, and run without a barrier."""

from __future__ import annotations

from collections import defaultdict

from vkdelegate.compiler.nodes import Binding, DispatchNode
from vkdelegate.ir.tensor import Storage

# Moving work earlier keeps its result alive for longer, so only small work moves, and not far.
_MOST_WAVES_EARLIER = 6
_SMALL_BYTES = 4 << 20
_MOST_PER_WAVE = 16


def schedule(nodes: list[DispatchNode]) -> list[list[DispatchNode]]:
    waves: list[list[DispatchNode]] = []
    accesses: dict[Storage, list[tuple[Binding, int]]] = defaultdict(list)
    writes: dict[Storage, list[tuple[Binding, int]]] = defaultdict(list)
    for node in nodes:
        written = sum(binding.end - binding.start for binding in node.bindings if binding.writes)
        wave = max(len(waves) - _MOST_WAVES_EARLIER, 0) if written <= _SMALL_BYTES else len(waves)
        for binding in node.bindings:
            for other, other_wave in (accesses if binding.writes else writes)[binding.storage]:
                if other_wave >= wave and other.start < binding.end and binding.start < other.end:
                    wave = other_wave + 1
        while wave < len(waves) and len(waves[wave]) >= _MOST_PER_WAVE:
            wave += 1
        if wave == len(waves):
            waves.append([])
        waves[wave].append(node)
        for binding in node.bindings:
            accesses[binding.storage].append((binding, wave))
            if binding.writes:
                writes[binding.storage].append((binding, wave))
    return waves
