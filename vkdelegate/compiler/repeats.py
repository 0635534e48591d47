"""Lowers a call that repeats an earlier one, over other storages, by copying that one's steps."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Storage, Tensor
from vkdelegate.ir.unread import holds_unread
from vkdelegate.ops.table import apply


class _LoweredCall(NamedTuple):
    given: list[Storage]
    created: dict[
        Storage, Storage
    ]  # each with its twin from before the call's results were narrowed
    steps: list[Step]
    results: list[Any]

    def is_self_contained(self) -> bool:
        """Otherwise it reads a packed weight, which is its own weight's alone."""
        used = {each.storage for each in self.results if isinstance(each, Tensor)}
        for step in self.steps:
            used.update(step.reads(), step.writes())
        return used <= {*self.given, *self.created}


class Repeats:
    """A call that checks indices is lowered afresh, so that its errors name its own layer."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, _LoweredCall] = {}

    def apply(self, builder: Builder, op: str, arguments: Sequence[Any]) -> list[Any]:
        given: dict[Storage, int] = {}
        key = op, builder.context, _outline(arguments, given)
        if call := self._calls.get(key):
            return _repeat(builder, call, list(given))

        work = builder.work
        first_step, first_fault = len(work.steps), len(work.faults)
        results = apply(builder, op, arguments)
        created = {storage: storage.twin() for storage in builder.created}
        call = _LoweredCall(list(given), created, work.steps[first_step:], results)
        is_plain = call.steps and len(work.faults) == first_fault and not holds_unread(results)
        if is_plain and call.is_self_contained():
            self._calls[key] = call
        return results


def _repeat(builder: Builder, call: _LoweredCall, given: list[Storage]) -> list[Any]:
    twins = {storage: original.twin() for storage, original in call.created.items()}
    builder.created += twins.values()
    twins.update(zip(call.given, given))
    for step in call.steps:
        builder.add(step.moved(twins))
    return [each.moved(twins) if isinstance(each, Tensor) else each for each in call.results]


def _outline(arguments: Sequence[Any], given: dict[Storage, int]) -> Hashable:
    """All that an operator can tell of its arguments. Numbers their storages in `given`."""
    outline: list[Hashable] = []
    for each in arguments:
        if isinstance(each, Tensor):
            storage = each.storage
            number = given.setdefault(storage, len(given))
            outline += number, storage.dtype, storage.count, storage.place, storage.is_all_true
            outline += storage.is_narrowed, each.dtype, each.shape, each.strides, each.offset
        elif isinstance(each, tuple):
            outline.append(_outline(each, given))
        else:
            outline.append(repr(each))  # 0.0 and -0.0 are equal, as are 1 and True
    return tuple(outline)
