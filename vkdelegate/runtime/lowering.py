"""Lowers a plain graph to steps, for one set of input shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from vkdelegate.errors import FormatError, UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Node, Ref
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.features import Features
from vkdelegate.ir.tensor import Place, Storage, Tensor
from vkdelegate.kernels.pointwise import copy_words
from vkdelegate.ops import OPERATORS
from vkdelegate.ops.table import apply
from vkdelegate.runtime.rewrites.attention import AttentionMatcher
from vkdelegate.runtime.rewrites.projections import merge_projections

Lowered: TypeAlias = "Tensor | int | float | bool"


class Lowering:
    """Holds what does not depend on the inputs' shapes."""

    def __init__(self, graph: Graph, resident: dict[int, Tensor], features: Features) -> None:
        """`resident` has a tensor for each constant and each piece of state."""
        if unknown := sorted({node.op for node in graph.nodes} - OPERATORS.keys()):
            raise UnsupportedError(
                f"This release of vkdelegate lacks the operators {', '.join(unknown)}. Upgrade it."
            )
        self._graph, self._resident = graph, resident
        self._nodes = merge_projections(graph.nodes, resident, features)
        uses = Counter(index for node in graph.nodes for index in node.inputs())
        uses.update([*graph.outputs, *(new for _, new in graph.updates)])
        self._wanted = [[uses[index] > 0 for index in node.outputs] for node in self._nodes]
        self._replaced = {new: state for state, new in graph.updates if uses[state] == 1}

    def lower(
        self, builder: Builder, inputs: Sequence[Lowered], output_place: Place
    ) -> list[Lowered]:
        graph = self._graph
        values: dict[int, Any] = dict(self._resident)
        builder.layer = "input"
        for index, given in zip(graph.inputs, inputs, strict=True):
            on_host = isinstance(given, Tensor) and given.storage.place is Place.HOST
            values[index] = builder.copy(given) if on_host and isinstance(given, Tensor) else given
        matcher = AttentionMatcher()
        for node, wanted in zip(self._nodes, self._wanted, strict=True):
            builder.wanted = wanted
            self._lower_node(builder, node, values, matcher)
        builder.layer, builder.half, builder.expendable = "output", False, None
        outputs = [_deliver(builder, values[index], output_place) for index in graph.outputs]
        builder.layer = "state"
        _update(builder, [(values[state], values[new]) for state, new in graph.updates])
        return outputs

    def _lower_node(
        self, builder: Builder, node: Node, values: dict[int, Any], matcher: AttentionMatcher
    ) -> None:
        builder.layer, builder.half, builder.created = node.layer, node.half, []
        state = self._replaced.get(node.outputs[0]) if node.outputs else None
        builder.expendable = None if state is None else values[state]
        where = f"{node.op} in {node.layer}" if node.layer else node.op
        arguments = _resolve(node.args, values)
        try:
            fused = matcher.replacement(builder, node.op, arguments)
            results = apply(builder, node.op, arguments) if fused is None else [fused]
        except UnsupportedError as error:
            raise UnsupportedError(f"Cannot run {where} on these inputs: {error}.") from None
        if len(results) != len(node.outputs):
            raise FormatError(
                f"{where} gives {len(results)} results, but the file expects {len(node.outputs)}."
            )
        if fused is None and results:
            matcher.observe(node.op, arguments, results[0])
        for index, result, wanted in zip(node.outputs, results, builder.wanted, strict=True):
            values[index] = result
            if not wanted or not isinstance(result, Tensor):
                continue
            if result.dtype is not (declared := self._graph.values[index].dtype):
                raise FormatError(f"{where} gives {result.dtype}, but the file expects {declared}.")
            if (
                node.half
                and result.storage.dtype is DType.FLOAT32
                and result.storage in builder.created
            ):
                result.storage.dtype = DType.FLOAT16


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


def _deliver(builder: Builder, value: Lowered, place: Place) -> Lowered:
    if not isinstance(value, Tensor):
        return value
    output = Tensor(Storage(value.dtype, value.numel, place), value.dtype, value.shape)
    if place is Place.HOST and value.dtype.bits < 32:
        # Narrow elements may be stored with atomics, which do not always work across a bus.
        copy_words(builder, builder.compute(value, value.dtype, order=range(value.rank)), output)
    else:
        builder.write(output, value)
    return output


def _update(builder: Builder, updates: list[tuple[Tensor, Tensor]]) -> None:
    changed = [(state, new) for state, new in updates if new is not state]
    # A new value that is a view of some state must be read before any state is written.
    safe = [builder.copy(new) if new.storage.place is Place.STATE else new for _, new in changed]
    for (state, _), new in zip(changed, safe, strict=True):
        builder.write(state, new)
