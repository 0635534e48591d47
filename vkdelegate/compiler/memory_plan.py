"""Gives activations whose lifetimes do not overlap the same memory."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from vkdelegate.compiler.nodes import DispatchNode
from vkdelegate.ir.tensor import BINDING_ALIGNMENT, Place, Storage, ceil_div, round_up

_PERIODS_IN_THE_NEXT = 16

_Period = tuple[int, int]  # a length in stages, and which of the periods of that length


@dataclass(frozen=True)
class MemoryPlan:
    arenas: list[int]  # the size of each
    places: dict[Storage, tuple[int, int]]  # an arena and an offset
    peak_live_bytes: int  # no plan could need less


def plan_memory(stages: list[list[DispatchNode]], arena_limit: int) -> MemoryPlan:
    """Places the largest first, each in the lowest gap that is free for its whole life."""
    births: dict[Storage, int] = {}
    deaths: dict[Storage, int] = {}
    for index, stage in enumerate(stages):
        for node in stage:
            for binding in node.bindings:
                if binding.storage.place is Place.ACTIVATION:
                    births.setdefault(binding.storage, index)
                    deaths[binding.storage] = index + 1

    sizes = {storage: round_up(storage.byte_size, BINDING_ALIGNMENT) for storage in births}
    arenas: list[_Arena] = []
    places, growth = {}, [0] * (len(stages) + 1)
    for storage, size in sorted(sizes.items(), key=lambda item: -item[1]):
        life = _life(births[storage], deaths[storage], len(stages))
        index, offset = _find_room(arenas, life, size, arena_limit)
        arenas[index].take(life, offset, offset + size)
        places[storage] = index, offset
        growth[births[storage]] += size
        growth[deaths[storage]] -= size
    return MemoryPlan([arena.size for arena in arenas], places, max(accumulate(growth)))


class _Life(NamedTuple):
    """A run of stages in periods of 1, 16, 256 and so on, so that a long one costs little more."""

    whole: list[_Period]  # the fewest that make it up
    partial: list[_Period]  # those that it covers only in part


@lru_cache(maxsize=4096)
def _life(birth: int, death: int, stage_count: int) -> _Life:
    life, length = _Life([], []), 1
    while length <= stage_count:
        longer = length * _PERIODS_IN_THE_NEXT
        first, end = ceil_div(birth, length), death // length
        inner_first = min(round_up(birth, longer) // length, end)
        inner_end = max(death // longer * _PERIODS_IN_THE_NEXT, inner_first, first)
        life.whole.extend(
            (length, at) for at in (*range(first, inner_first), *range(inner_end, end))
        )
        ends = {birth // length, (death - 1) // length}
        life.partial.extend((length, at) for at in ends if not first <= at < end)
        length = longer
    return life


class _Arena:
    """The bytes in use in each period, as the sorted edges of ranges that do not touch."""

    def __init__(self) -> None:
        self.size = 0
        self._throughout: dict[_Period, list[int]] = defaultdict(list)
        self._at_times: dict[_Period, list[int]] = defaultdict(list)

    def lowest_gap(self, life: _Life, size: int) -> int:
        used = [self._at_times[period] for period in life.whole]
        used += [self._throughout[period] for period in life.partial]
        offset = 0
        for start, end in sorted([span for edges in used for span in zip(edges[::2], edges[1::2])]):
            if start - offset >= size:
                break
            offset = max(offset, end)
        return offset

    def take(self, life: _Life, start: int, end: int) -> None:
        self.size = max(self.size, end)
        used = [self._at_times[period] for period in life.whole + life.partial]
        for edges in used + [self._throughout[period] for period in life.whole if period[0] > 1]:
            before, after = bisect_left(edges, start), bisect_right(edges, end)
            # At an odd position, the new edge falls within a range and so is not needed.
            edges[before:after] = (start, end)[before % 2 : 2 - after % 2]


def _find_room(arenas: list[_Arena], life: _Life, size: int, limit: int) -> tuple[int, int]:
    for index, arena in enumerate(arenas):
        offset = arena.lowest_gap(life, size)
        if offset + size <= limit or not offset:
            return index, offset
    arenas.append(_Arena())
    return len(arenas) - 1, 0
