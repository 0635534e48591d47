"""Cuts work into submissions that are short enough for a driver's watchdog."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil, prod
from typing import TYPE_CHECKING

from vkdelegate.compiler.nodes import DispatchNode
from vkdelegate.ir.features import Features
from vkdelegate.ir.tensor import ceil_div

if TYPE_CHECKING:
    from vkdelegate.vk.commands import Launch

# Work is estimated in floating-point operations, or what takes as long on a weak GPU.
_WORK_PER_CORE_AND_SUBMISSION = 4e9
_WORK_PER_BOUND_BYTE = 8
_WORK_PER_INSTRUCTION = 2
_WORK_PER_DISPATCH = 1e6
_MOST_SLICES = 4096


def budget(features: Features) -> float:
    return features.cores * _WORK_PER_CORE_AND_SUBMISSION


def work_of(node: DispatchNode) -> float:
    work = _WORK_PER_DISPATCH + node.step.flops
    for _, start, end, _ in node.bindings:
        work += _WORK_PER_BOUND_BYTE * (end - start)
    for chain in node.step.chains:
        work += _WORK_PER_INSTRUCTION * prod(chain.shape) * len(chain.form.code)
    return work


def slice_count(work: float, features: Features) -> int:
    """Into how many parts to cut one dispatch. A cut idles the GPU, so there is some leeway."""
    return min(ceil(work / (2 * budget(features))), _MOST_SLICES, features.max_groups)


def sliced(launch: Launch, count: int) -> Iterator[Launch]:
    """Parts of a launch's grid. Each is whole rows, since shaders number groups by row length."""
    groups = prod(launch.grid)
    rows = max(launch.grid[1], min(count, groups))
    width, step = ceil_div(groups, rows), ceil_div(rows, count)
    for start in range(0, rows, step):
        yield launch._replace(grid=(width, min(step, rows - start)), base=(0, start))


def split(
    waves: Sequence[Sequence[tuple[Launch, float]]], features: Features
) -> list[list[list[Launch]]]:
    """The waves of each submission, from launches with their work."""
    submissions: list[list[list[Launch]]] = []
    most, left = budget(features), -1.0
    for wave in waves:
        current: list[Launch] = []
        for launch, work in wave:
            if work > left:
                submissions.append([])
                current, left = [], most
            if not current:
                submissions[-1].append(current)
            current.append(launch)
            left -= work
    return submissions
