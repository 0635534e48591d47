"""Lowers a call that repeats an earlier one, over other storages, by copying that one's steps."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Storage, Tensor
from vkdelegate.ops.table import apply


class _Call(NamedTuple):
    given: list[Storage]
    created: dict[Storage, DType]  # the types are those from before any was narrowed
    steps: list[Step]
    results: list[Any]

    def is_self_contained(self) -> bool:
        """Otherwise it reads a packed weight, which is its own weight's alone."""
        used = {each.storage for each in self.results if isinstance(each, Tensor)}
        for step in self.steps:
            used.update(step.reads(), step.writes())
        return used <= {*self.given, *self.created}


class Repeats:
    """Calls that involve state, notes of origin or checked indices are always lowered afresh."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._calls: dict[Hashable, _Call] = {}

    def apply(self, op: str, arguments: Sequence[Any]) -> list[Any]:
        builder = self._builder
        given: dict[Storage, int] = {}
        key = op, builder.half, tuple(builder.wanted), _outline(arguments, given)
        if builder.expendable is not None or not builder.origins.keys().isdisjoint(given):
            return apply(builder, op, arguments)
        if call := self._calls.get(key):
            return self._repeat(call, list(given))

        first_step, notes = len(builder.steps), (len(builder.faults), len(builder.origins))
        results = apply(builder, op, arguments)
        created = {storage: storage.dtype for storage in builder.created}
        call = _Call(list(given), created, builder.steps[first_step:], results)
        left_no_note = notes == (len(builder.faults), len(builder.origins))
        if call.steps and left_no_note and call.is_self_contained():
            self._calls[key] = call
        return results

    def _repeat(self, call: _Call, given: list[Storage]) -> list[Any]:
        twins = {storage: Storage(dtype, storage.count) for storage, dtype in call.created.items()}
        self._builder.created += twins.values()
        twins.update(zip(call.given, given))
        for step in call.steps:
            self._builder.add(step.moved(twins))
        return [each.moved(twins) if isinstance(each, Tensor) else each for each in call.results]


def _outline(arguments: Sequence[Any], given: dict[Storage, int]) -> Hashable:
    """All that an operator can tell of its arguments. Numbers their storages in `given`."""
    outline: list[Hashable] = []
    for each in arguments:
        if isinstance(each, Tensor):
            storage = each.storage
            number = given.setdefault(storage, len(given))
            outline += number, storage.dtype, storage.count, storage.place, storage.is_all_true
            outline += each.dtype, each.shape, each.strides, each.offset
        elif isinstance(each, tuple):
            outline.append(_outline(each, given))
        else:
            outline.append(repr(each))  # 0.0 and -0.0 are equal, as are 1 and True
    return tuple(outline)
