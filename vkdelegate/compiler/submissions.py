"""Cuts work into submissions that are short enough for a driver's watchdog."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil, prod

from vkdelegate.compiler.nodes import DispatchNode
from vkdelegate.format.executable import Dispatch, Stage
from vkdelegate.format.target import Target
from vkdelegate.ir.tensor import ceil_div

# Work is estimated in floating-point operations, or what takes as long on a weak GPU.
_WORK_PER_BOUND_BYTE = 8
_WORK_PER_INSTRUCTION = 2
_WORK_PER_DISPATCH = 1e6
_MOST_SLICES = 4096


def budget(target: Target) -> float:
    return target.tuning.cores * target.tuning.work_per_core_and_submission


def work_of(node: DispatchNode) -> float:
    work = _WORK_PER_DISPATCH + node.step.flops
    for _, start, end, _ in node.bindings:
        work += _WORK_PER_BOUND_BYTE * (end - start)
    for chain in node.step.chains:
        work += _WORK_PER_INSTRUCTION * prod(chain.shape) * len(chain.code.instructions)
    return work


def slice_count(work: float, target: Target) -> int:
    """Into how many parts to cut one dispatch. A cut idles the GPU, so there is some leeway."""
    return min(ceil(work / (2 * budget(target))), _MOST_SLICES, target.features.max_groups)


def sliced(dispatch: Dispatch, count: int) -> Iterator[Dispatch]:
    """Parts of a grid. Each is whole rows, since shaders number groups by the length of a row."""
    groups = prod(dispatch.grid)
    rows = max(dispatch.grid[1], min(count, groups))
    width, step = ceil_div(groups, rows), ceil_div(rows, count)
    for start in range(0, rows, step):
        yield dispatch._replace(grid=(width, min(step, rows - start)), base=(0, start))


def split(stages: Sequence[Sequence[tuple[Dispatch, float]]], target: Target) -> list[list[Stage]]:
    """The stages of each submission, from dispatches with their work."""
    submissions: list[list[Stage]] = []
    most, left = budget(target), -1.0
    for stage in stages:
        current: Stage = []
        for dispatch, work in stage:
            if work > left:
                submissions.append([])
                current, left = [], most
            if not current:
                submissions[-1].append(current)
            current.append(dispatch)
            left -= work
    return submissions
