"""Runs the branches and loops that need the host. Their tensors stay on the GPU between turns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkdelegate.errors import InputError
from vkdelegate.format import flow
from vkdelegate.format.flow import Body
from vkdelegate.format.graph import Node, Ref
from vkdelegate.runtime.device_tensor import DeviceTensor

Run: TypeAlias = Callable[[Body, Sequence[Any]], list[Any]]


def run_call(node: Node, inputs: Sequence[Any], run: Run) -> list[Any]:
    """`inputs` has a value for each of `node.inputs()`."""
    given = iter(inputs)

    def resolve(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return [*map(resolve, argument)]
        return next(given) if isinstance(argument, Ref) else argument

    arguments = resolve(node.args)
    if node.op == flow.BRANCH:
        return run(*(arguments[1:3] if arguments[0] else arguments[3:]))
    return _scan(run, *arguments) if node.op == flow.FOR_EACH else _loop(run, node, *arguments[:4])


def _loop(
    run: Run, node: Node, holds: bool, body: Body, operands: list[Any], max_turns: int
) -> list[Any]:
    carries, others, turns = operands[: body.varying], operands[body.varying :], 0
    while holds:
        if turns >= max_turns:
            raise InputError(f"The call failed: {flow.endless(node)}.")
        *carries, holds = run(body, [*carries, *others])
        turns += 1
    return carries


def _scan(run: Run, body: Body, operands: list[Any], count: int) -> list[Any]:
    carries, others, ends = operands[:count], operands[body.varying :], []
    tables = [table._elements() for table in operands[count : body.varying]]
    for at in range(len(tables[0])):
        results = run(body, [*carries, *(table[at, ...] for table in tables), *others])
        carries = results[:count]
        ends.append(results[count:])
    return [*carries, *map(_stacked, zip(*ends))]


def _stacked(rows: Sequence[DeviceTensor]) -> NDArray[Any]:
    if len(shapes := {row.shape for row in rows}) > 1:
        raise InputError(f"The call failed: a scan's rows have the shapes {sorted(shapes)}.")
    return np.stack([row._elements() for row in rows])
