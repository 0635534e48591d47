"""Lowers a plain graph to steps, for one set of input shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any, TypeAlias

from vkdelegate.compiler import rewrites
from vkdelegate.compiler.bounds import Sizes, check_result
from vkdelegate.compiler.checks import as_error
from vkdelegate.compiler.delivery import Delivery, Lowered, is_far
from vkdelegate.compiler.flow import Flow, Turn
from vkdelegate.compiler.nesting import draws, nest
from vkdelegate.compiler.phases import Rests, handed_on
from vkdelegate.compiler.repeats import Repeats
from vkdelegate.compiler.rewrites.matching import rewrite
from vkdelegate.errors import Error, UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.format.executable import Rest
from vkdelegate.format.flow import MARKERS, NESTED, Body, bodies_in
from vkdelegate.format.graph import Graph, Node, Ref, Role
from vkdelegate.format.target import Features, Target
from vkdelegate.ir.builder import Builder, CallContext, Work
from vkdelegate.ir.step import MAX_BINDINGS, Step, binds_within_limits
from vkdelegate.ir.tensor import Place, Storage, Tensor, check_shape
from vkdelegate.ir.unread import Bounded, NeedsHost, Padded, Unread
from vkdelegate.ops import OPERATORS
from vkdelegate.ops.bounded.numbers import number_in
from vkdelegate.ops.bounded.padding import extents, fitted
from vkdelegate.ops.bounded.table import apply_bounded, only_if

_Apply: TypeAlias = Callable[[Builder, str, Sequence[Any]], list[Any]]


class Lowering:
    """Holds what does not depend on the inputs' shapes."""

    def __init__(self, graph: Graph, resident: dict[int, Tensor], target: Target) -> None:
        """`resident` has a tensor for each constant and each piece of state."""
        if unknown := sorted({node.op for node in graph.nodes} - {*OPERATORS, *MARKERS, *NESTED}):
            raise UnsupportedError(
                f"This release of vkdelegate lacks the operators {', '.join(unknown)}. Upgrade it."
            )
        self._resident, self._target = resident, target
        with _planning("the model's graph"):
            graph = nest(graph)
            self._graph = rewrite(
                graph,
                rewrites.count_first,
                rewrites.fuse_rms_norm,
                partial(rewrites.merge_linears, target.features.max_binding_bytes),
                partial(rewrites.pair_gates, target.features),
                rewrites.fuse_attention,
                rewrites.fuse_operands,
            )
        self._rests = Rests(self._graph)
        self._bodies = {
            body: Lowering(body.graph, resident, target)
            for node in graph.nodes
            if node.op in NESTED
            for body in bodies_in(node)
        }
        uses = Counter(index for node in graph.nodes for index in node.inputs())
        uses.update([*graph.outputs, *(new for _, new in graph.updates)])
        replaced = {new: resident[state] for state, new in graph.updates if uses[state] == 1}
        added = range(len(graph.values), len(self._graph.values))  # by the rewrites
        self._contexts = [
            CallContext(
                node.half,
                wanted=tuple(uses[index] > 0 or index in added for index in node.outputs),
                expendable=replaced.get(node.outputs[0]) if node.outputs else None,
                fast=node.fast,
            )
            for node in self._graph.nodes
        ]

    def lower(
        self, work: Work, inputs: Sequence[Lowered], sizes: Sizes, output_place: Place
    ) -> tuple[list[Lowered], Rest | None]:
        """Adds the graph's steps to `work`. Returns its outputs, or else the inputs of its rest."""
        graph, target = self._graph, self._target
        values: dict[int, Any] = dict(self._resident)
        with _planning("the model's inputs"):
            builder = Builder(target, work, layer="input")
            for index, given in zip(graph.inputs, inputs, strict=True):
                values[index] = given
                if isinstance(given, Tensor) and is_far(given.storage.place, target.features):
                    values[index] = builder.copy(given)
        put_off, unread = self._lower_nodes(work, values, Repeats(), range(len(graph.nodes)))
        with _planning("the model's results"):
            builder = Builder(target, work, layer="output")
            if (unread or put_off) and (rest := self._rests.after(values, put_off)):
                deliver = Delivery(builder, Place.CALLER)
                return [deliver(values[index]) for index in handed_on(rest)], rest
            if graph.checks_outputs:
                self._check_results(values, sizes)
            deliver = Delivery(builder, output_place)
            outputs = [deliver(values[index]) for index in graph.outputs]
            updates = [(values[state], values[new]) for state, new in graph.updates]
            _update(Builder(target, work, layer="state"), updates)
        return outputs, None

    def _lower_nodes(
        self, work: Work, values: dict[int, Any], repeats: Repeats, positions: Iterable[int]
    ) -> tuple[dict[int, str], set[int]]:
        """Returns the nodes that are put off, by position, and the values that are unread."""
        put_off: dict[int, str] = {}
        unread = {index for index, value in values.items() if isinstance(value, Unread | Padded)}
        for at in positions:
            node, context = self._graph.nodes[at], self._contexts[at]
            apply: _Apply = repeats.apply
            if put_off and not all(index in values for index in node.inputs()):
                put_off[at] = ""
                continue
            if node.op in NESTED:
                apply = partial(self._apply_nested, node)
            elif unread and not unread.isdisjoint(node.inputs()):
                context, apply = replace(context, expendable=None), self._bounded(node)
            try:
                builder = Builder(self._target, work, context, node.layer)
                unread.update(self._lower_node(builder, node, values, apply))
            except NeedsHost as need:
                put_off[at] = _waits(node, need)
            except Exception as error:
                if node.op in NESTED and isinstance(error, Error) and error.__cause__:
                    raise  # it names a call inside
                where = f"{node.op} in {node.layer}" if node.layer else node.op
                raise as_error(error, where) from error
        return put_off, unread

    def _apply_nested(
        self, node: Node, builder: Builder, op: str, arguments: Sequence[Any]
    ) -> list[Any]:
        def turns_of(body: Body) -> Turn:
            return self._bodies[body]._turns(builder.work, body.varying)

        return Flow(builder, node, turns_of).lower(arguments)

    def _turns(self, work: Work, varying: int) -> Turn:
        """Of a body. Later turns skip the nodes that do not depend on its `varying` inputs."""
        graph, values, repeats = self._graph, dict[int, Any](self._resident), Repeats()
        changing, again = set(graph.inputs[:varying]), []
        for at, node in enumerate(graph.nodes):
            if draws(node) or not changing.isdisjoint(node.inputs()):
                changing.update(node.outputs)
                again.append(at)
        positions = chain([range(len(graph.nodes))], repeat(again))

        def turn(inputs: Sequence[Any]) -> list[Any]:
            for index in changing:
                values.pop(index, None)
            values.update(zip(graph.inputs, inputs, strict=True))
            put_off, _ = self._lower_nodes(work, values, repeats, next(positions))
            if rest := self._rests.after(values, put_off):
                raise NeedsHost(rest.reason)
            return [values[index] for index in graph.outputs]

        return turn

    def _check_results(self, values: dict[int, Any], sizes: Sizes) -> None:
        graph = self._graph
        for declared, index in (*zip(graph.outputs, graph.outputs), *graph.updates):
            if graph.values[declared].role is not Role.SCALAR:
                check_result(graph, graph.values[declared], _shape(values[index]), sizes)

    def _bounded(self, node: Node) -> _Apply:
        def apply(builder: Builder, op: str, arguments: Sequence[Any]) -> list[Any]:
            results = apply_bounded(builder, op, arguments)
            for index, result, wanted in zip(node.outputs, results, builder.context.wanted):
                # A tensor of rank 0 stands in for a number, but may promote types differently.
                if wanted and isinstance(result, Tensor | Padded):
                    only_if(Padded.of(result).tensor.dtype is self._graph.values[index].dtype)
            return results

        return apply

    def _lower_node(
        self, builder: Builder, node: Node, values: dict[int, Any], apply: _Apply
    ) -> list[int]:
        """Returns those of its results that are unread."""
        first_step, unread = len(builder.work.steps), []
        results = apply(builder, node.op, _resolve(node.args, values))
        if len(results) != len(node.outputs):
            raise ValueError(f"it gives {len(results)} results, not {len(node.outputs)}")
        for index, result, wanted in zip(node.outputs, results, builder.context.wanted):
            values[index] = result
            if not wanted:
                continue
            declared = self._graph.values[index]
            if declared.role is Role.SCALAR:
                if node.op == "aten._local_scalar_dense":
                    values[index] = result = number_in(builder, result)
                if not isinstance(result, int | float | Unread):
                    raise TypeError(f"it gives {result!r}, not a number")
                unread += [index] * isinstance(result, Unread)
                continue
            tensor = result.tensor if isinstance(result, Padded) else result
            if not isinstance(tensor, Tensor) or tensor.dtype is not declared.dtype:
                raise TypeError(f"it gives {result!r}, not a tensor of {declared.dtype}")
            check_shape(tensor.shape)
            storage = tensor.storage
            if tensor is not result:  # it is never narrowed, as its padding might overflow
                unread.append(index)
            elif node.half and storage.dtype is DType.FLOAT32 and storage in builder.created:
                _narrow(storage, builder.work.steps[first_step:], builder.features)
        return unread


@contextmanager
def _planning(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise as_error(error, what) from error


def _narrow(storage: Storage, steps: list[Step], features: Features) -> None:
    """Stores it as halves, unless a step that writes it has no binding left to report overflow."""
    storage.narrow()
    if features.max_buffers < MAX_BINDINGS and not all(
        binds_within_limits(step, step.source, step.sink, features)
        for step in steps
        if storage in step.writes()
    ):
        storage.dtype, storage.is_narrowed = DType.FLOAT32, False


def _resolve(arguments: tuple[Any, ...], values: dict[int, Any]) -> tuple[Any, ...]:
    return tuple(
        [
            values[each.index]
            if type(each) is Ref
            else _resolve(each, values)
            if type(each) is tuple
            else each
            for each in arguments
        ]
    )


def _waits(node: Node, need: NeedsHost) -> str:
    place = f" in {node.layer}" * bool(node.layer) + f" at {node.source}" * bool(node.source)
    if node.op in NESTED:
        return f"in the {node.op}{place}, {need}"
    why = f", as {need}" if need.args else ""
    return f"{node.op}{place} needs a size or a number that depends on data{why}"


def _shape(value: Bounded) -> tuple[int | None, ...]:
    return tuple([None if isinstance(size, Unread) else size for size in Padded.of(value).sizes])


def _update(builder: Builder, updates: list[tuple[Tensor, Bounded]]) -> None:
    changed = [
        (state, fitted(builder, new, extents(Padded.of(state))).tensor)
        for state, new in updates
        if new is not state
    ]
    # A new value that is a view of some state must be read before any state is written.
    safe = [builder.copy(new) if new.storage.place is Place.STATE else new for _, new in changed]
    for (state, _), new in zip(changed, safe, strict=True):
        builder.write(state, new)
