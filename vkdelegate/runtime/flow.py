"""Runs the branches and loops that need the host. Their tensors stay on the GPU between turns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from vkdelegate.errors import InputError
from vkdelegate.format import flow
from vkdelegate.format.flow import Body
from vkdelegate.format.graph import Node, Ref
from vkdelegate.runtime.device_tensor import DeviceTensor

Run: TypeAlias = Callable[[Body, Sequence[Any]], list[Any]]
_Stack: TypeAlias = Callable[[list[Any]], Any]


def arguments_of(node: Node, inputs: Sequence[Any]) -> list[Any]:
    """`inputs` has a value for each of `node.inputs()`."""
    given = iter(inputs)

    def resolve(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return [*map(resolve, argument)]
        return next(given) if isinstance(argument, Ref) else argument

    return [*map(resolve, node.args)]


def run_call(node: Node, arguments: list[Any], run: Run, stack: _Stack = np.stack) -> list[Any]:
    if node.op == flow.BRANCH:
        return run(*(arguments[1:3] if arguments[0] else arguments[3:]))
    if node.op == flow.FOR_EACH:
        return _scan(run, stack, *arguments)
    return _loop(run, node, *arguments[:4])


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


def _scan(run: Run, stack: _Stack, body: Body, operands: list[Any], count: int) -> list[Any]:
    carries, others, ends = operands[:count], operands[body.varying :], []
    tables = [*map(_on_host, operands[count : body.varying])]
    for at in range(len(tables[0])):
        results = run(body, [*carries, *(table[at, ...] for table in tables), *others])
        carries = results[:count]
        ends.append([*map(_on_host, results[count:])])
        if any(new.shape != first.shape for new, first in zip(ends[-1], ends[0])):
            raise InputError("The call failed: the rows that a scan makes differ in shape.")
    return [*carries, *(stack(list(rows)) for rows in zip(*ends))]


def _on_host(tensor: Any) -> Any:
    return tensor._elements() if isinstance(tensor, DeviceTensor) else tensor
