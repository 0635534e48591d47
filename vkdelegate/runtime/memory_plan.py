"""Gives activations whose lifetimes do not overlap the same memory."""

from __future__ import annotations

from dataclasses import dataclass

from vkdelegate.ir.tensor import BINDING_ALIGNMENT, Place, Storage, round_up
from vkdelegate.runtime.nodes import DispatchNode


@dataclass(frozen=True)
class MemoryPlan:
    arenas: list[int]  # the size of each
    places: dict[Storage, tuple[int, int]]  # an arena and an offset
    peak_live_bytes: int  # no plan could need less


def plan_memory(waves: list[list[DispatchNode]], arena_limit: int) -> MemoryPlan:
    """Places the largest first, each in the lowest gap that is free for its whole life."""
    lives: dict[Storage, range] = {}
    for index, wave in enumerate(waves):
        for node in wave:
            for storage, *_ in node.bindings:
                if storage.place is Place.ACTIVATION:
                    lives[storage] = range(
                        lives[storage].start if storage in lives else index, index + 1
                    )

    taken: list[list[tuple[int, int, int]]] = [[] for _ in waves]  # arena, start, end
    arenas: list[int] = []
    places = {}
    for storage in sorted(lives, key=lambda each: -each.byte_size):
        size = round_up(storage.byte_size, BINDING_ALIGNMENT)
        neighbours = sorted({span for wave in lives[storage] for span in taken[wave]})
        for arena in range(len(arenas) + 1):
            offset = _lowest_gap([span[1:] for span in neighbours if span[0] == arena], size)
            if offset + size <= arena_limit or not offset:
                break
        arenas += [0] * (arena == len(arenas))
        arenas[arena] = max(arenas[arena], offset + size)
        places[storage] = arena, offset
        for wave_index in lives[storage]:
            taken[wave_index].append((arena, offset, offset + size))
    peak = max((sum(end - start for _, start, end in spans) for spans in taken), default=0)
    return MemoryPlan(arenas, places, peak)


def _lowest_gap(spans: list[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, end in spans:
        if start - offset >= size:
            break
        offset = max(offset, end)
    return offset
