"""Lowers branches and loops that can stay on the GPU. The others raise `NeedsHost`.

A loop is lowered once for each turn. Whether a body runs is a word in GPU memory, its guard, which
each of its launches reads first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from vkdelegate.errors import InputError, UnsupportedError
from vkdelegate.format import flow
from vkdelegate.format.dtypes import DType
from vkdelegate.format.flow import Body
from vkdelegate.format.graph import Node
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import call, where
from vkdelegate.ir.step import Scope
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ir.unread import NeedsHost, Number, Unread, operand
from vkdelegate.ops.arguments import require
from vkdelegate.ops.bounded.numbers import ensure

# Beyond these, compiling takes longer than many calls that wait for each turn.
MOST_TURNS = 4096
MOST_STEPS = 50_000

Turn: TypeAlias = Callable[
    [Sequence[Any]], list[Any]
]  # adds steps for a body, and gives its results


class Flow:
    """Lowers one call. `turns_of` gives a new `Turn`, which does only once what need not vary."""

    def __init__(self, builder: Builder, node: Node, turns_of: Callable[[Body], Turn]) -> None:
        self._target, self._work, self._node = builder.target, builder.work, node
        self._turns_of, self._first_step = turns_of, len(builder.work.steps)

    def lower(self, arguments: Sequence[Any]) -> list[Any]:
        kinds: dict[str, Callable[..., list[Any]]]
        kinds = {flow.BRANCH: self._branch, flow.FOR_EACH: self._scan, flow.REPEAT: self._loop}
        try:
            results = kinds[self._node.op](*arguments)
        except NeedsHost:
            del self._work.steps[self._first_step :]
            raise
        # An operand that is handed back must not pass for state that may be overwritten.
        return [x.restride(x.shape, x.strides) if isinstance(x, Tensor) else x for x in results]

    @property
    def _builder(self) -> Builder:
        return Builder(self._target, self._work, layer=self._node.layer)

    def _branch(self, holds: Number, *bodies: Any) -> list[Any]:
        branches = bodies[:2], bodies[2:]
        if not isinstance(holds, Unread):
            body, operands = branches[not holds]
            return self._turns_of(body)(operands)
        ends = []
        for (body, operands), when in zip(branches, (True, False)):
            with self._within(self._guard(holds, self._work.scope, when)) as scope:
                ends.append((scope, self._tentative(self._turns_of(body), operands)))
        results = [self._joined(pair) for pair in zip(ends[0][1], ends[1][1])]
        for scope, own in ends:
            with self._within(scope):
                self._write(results, own)
        return results

    def _scan(self, body: Body, operands: Sequence[Any], count: int) -> list[Any]:
        carries, others = operands[:count], operands[body.varying :]
        tables = _of_known_sizes(operands[count : body.varying])
        turn, turns = self._turns_of(body), tables[0].shape[0]
        if not turns:
            return [*carries, *self._no_rows(turn, carries, tables, others)]
        ends: list[Tensor] = []
        for at in range(turns):
            with self._within(Scope(self._work.scope.guard)):
                results = turn([*carries, *(table.select(0, at) for table in tables), *others])
                carries, rows = results[:count], _of_known_sizes(results[count:])
                ends = ends or [self._joined([row], turns) for row in rows]
                self._write([stack.select(0, at) for stack in ends], rows)
            if not at:
                self._check_length(turns)
        return [*carries, *ends]

    def _no_rows(
        self, turn: Turn, carries: Sequence[Any], tables: list[Tensor], others: Sequence[Any]
    ) -> list[Tensor]:
        """A turn is lowered only to learn their shapes."""
        rows = [self._builder.empty(table.shape[1:], table.dtype) for table in tables]
        try:
            results = _of_known_sizes(turn([*carries, *rows, *others])[len(carries) :])
        except NeedsHost:
            raise UnsupportedError("it has no rows, and their sizes depend on data") from None
        del self._work.steps[self._first_step :]
        return [self._joined([row], 0) for row in results]

    def _loop(
        self, holds: Number, body: Body, operands: Sequence[Any], turns: int, unrolled: bool
    ) -> list[Tensor]:
        if not unrolled:
            raise NeedsHost("its turns depend on data")
        first, others = _of_known_sizes(operands[: body.varying]), operands[body.varying :]
        carries = [self._builder.compute(x, x.dtype) for x in first]
        turn, scope = self._turns_of(body), self._guard(holds, self._work.scope)
        for at in range(turns):
            with self._within(scope):
                *results, holds = self._tentative(turn, [*carries, *others])
                # One that is a view of a carry must be read before any carry is written.
                own = {x.storage for x in carries}
                results = _of_known_sizes(results)
                safe = [self._builder.copy(x) if x.storage in own else x for x in results]
                if isinstance(holds, Unread) and holds.tensor.storage in own:
                    holds = Unread(self._builder.copy(holds.tensor))
                self._write(carries, safe)
            scope = self._guard(holds, scope)
            if not at:
                self._check_length(turns)
        assert scope.guard is not None
        ensure(self._builder, call("equal", scope.guard, 0), flow.endless(self._node))
        return carries

    def _guard(self, holds: Number, around: Scope, when: bool = True) -> Scope:
        """Its guard is written even where nothing around it runs, since launches read it then."""
        runs: Any = where(call("equal", operand(holds), 0), int(not when), int(when))
        with self._within(Scope()):
            value = runs if around.guard is None else runs & around.guard
            return Scope(self._builder.compute(value, DType.INT32))

    @contextmanager
    def _within(self, scope: Scope) -> Iterator[Scope]:
        outer, self._work.scope = self._work.scope, scope
        try:
            yield scope
        finally:
            self._work.scope = outer

    def _tentative(self, turn: Turn, operands: Sequence[Any]) -> list[Any]:
        """A body that cannot take these sizes is no error until it has to run."""
        try:
            return turn(operands)
        except (UnsupportedError, InputError) as error:
            raise NeedsHost(f"its body cannot run at these sizes ({error})") from None

    def _joined(self, parts: Sequence[Any], *leading: int) -> Tensor:
        """Room for any one of these, or for so many."""
        first, *_ = parts = _of_known_sizes(parts)
        order = None if leading else first.order
        result = self._builder.empty((*leading, *first.shape), first.dtype, order)
        if all(part.storage.is_narrowed for part in parts):
            result.storage.narrow()
        return result

    def _write(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for target, value in zip(targets, values, strict=True):
            require(target.dtype is value.dtype, "its results differ in type")
            if target.shape != value.shape:
                raise NeedsHost("the shapes of its results depend on data")
            self._builder.write(target, value)

    def _check_length(self, turns: int) -> None:
        """Call it after the first turn."""
        steps = (len(self._work.steps) - self._first_step) * turns
        if turns > MOST_TURNS or steps > MOST_STEPS:
            raise NeedsHost(
                f"{turns:,} turns and {steps:,} launches are beyond the {MOST_TURNS:,} and "
                f"{MOST_STEPS:,} that a loop is unrolled to"
            )


def _of_known_sizes(values: Sequence[Any]) -> list[Tensor]:
    if not all(isinstance(each, Tensor) for each in values):
        raise NeedsHost("the size of one of its tensors depends on data")
    return list(values)
