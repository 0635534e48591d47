"""Lowers a plain graph to steps, for one set of input shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

from vkdelegate.compiler import rewrites
from vkdelegate.compiler.bounds import Sizes, check_result
from vkdelegate.compiler.checks import as_error
from vkdelegate.compiler.repeats import Repeats
from vkdelegate.compiler.rewrites.matching import rewrite
from vkdelegate.errors import UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Node, Ref, Role
from vkdelegate.format.target import Features, Target
from vkdelegate.ir.builder import Builder, CallContext, Work
from vkdelegate.ir.step import MAX_BINDINGS, Step, binds_within_limits
from vkdelegate.ir.tensor import Place, Storage, Tensor, check_shape
from vkdelegate.kernels.pointwise import copy_words
from vkdelegate.ops import OPERATORS

Lowered: TypeAlias = "Tensor | int | float | bool"


class Lowering:
    """Holds what does not depend on the inputs' shapes."""

    def __init__(self, graph: Graph, resident: dict[int, Tensor], target: Target) -> None:
        """`resident` has a tensor for each constant and each piece of state."""
        if unknown := sorted({node.op for node in graph.nodes} - OPERATORS.keys()):
            raise UnsupportedError(
                f"This release of vkdelegate lacks the operators {', '.join(unknown)}. Upgrade it."
            )
        self._resident, self._target = resident, target
        try:
            self._graph = rewrite(
                graph,
                rewrites.fuse_rms_norm,
                partial(rewrites.merge_linears, target.features.max_binding_bytes),
                rewrites.fuse_attention,
                rewrites.fuse_operands,
            )
        except Exception as error:
            raise as_error(error, "the model's graph") from error
        uses = Counter(index for node in graph.nodes for index in node.inputs())
        uses.update([*graph.outputs, *(new for _, new in graph.updates)])
        replaced = {new: resident[state] for state, new in graph.updates if uses[state] == 1}
        self._contexts = [
            CallContext(
                node.half,
                wanted=tuple(uses[index] > 0 for index in node.outputs),
                expendable=replaced.get(node.outputs[0]) if node.outputs else None,
                fast=node.fast,
            )
            for node in self._graph.nodes
        ]

    def lower(
        self, work: Work, inputs: Sequence[Lowered], sizes: Sizes, output_place: Place
    ) -> list[Lowered]:
        """Adds the graph's steps to `work`, and returns its outputs."""
        graph, target = self._graph, self._target
        values: dict[int, Any] = dict(self._resident)
        repeats, where = Repeats(), "the model's inputs"
        try:
            builder = Builder(target, work, layer="input")
            for index, given in zip(graph.inputs, inputs, strict=True):
                values[index] = given
                if isinstance(given, Tensor) and _is_far(given.storage.place, target.features):
                    values[index] = builder.copy(given)
            for node, context in zip(graph.nodes, self._contexts, strict=True):
                where = f"{node.op} in {node.layer}" if node.layer else node.op
                self._lower_node(Builder(target, work, context, node.layer), node, values, repeats)
            where = "the model's results"
            self._check_results(values, sizes)
            builder = Builder(target, work, layer="output")
            outputs = [_deliver(builder, values[index], output_place) for index in graph.outputs]
            updates = [(values[state], values[new]) for state, new in graph.updates]
            _update(Builder(target, work, layer="state"), updates)
        except Exception as error:
            raise as_error(error, where) from error
        return outputs

    def _check_results(self, values: dict[int, Any], sizes: Sizes) -> None:
        graph = self._graph
        for declared, index in (*zip(graph.outputs, graph.outputs), *graph.updates):
            if graph.values[declared].role is not Role.SCALAR:
                check_result(graph, graph.values[declared], values[index].shape, sizes)

    def _lower_node(
        self, builder: Builder, node: Node, values: dict[int, Any], repeats: Repeats
    ) -> None:
        first_step = len(builder.work.steps)
        results = repeats.apply(builder, node.op, _resolve(node.args, values))
        if len(results) != len(node.outputs):
            raise ValueError(f"it gives {len(results)} results, not {len(node.outputs)}")
        for index, result, wanted in zip(node.outputs, results, builder.context.wanted):
            values[index] = result
            if not wanted:
                continue
            declared = self._graph.values[index]
            if declared.role is Role.SCALAR:
                if not isinstance(result, int | float):
                    raise TypeError(f"it gives {result!r}, not a number")
                continue
            if not isinstance(result, Tensor) or result.dtype is not declared.dtype:
                raise TypeError(f"it gives {result!r}, not a tensor of {declared.dtype}")
            check_shape(result.shape)
            storage = result.storage
            if node.half and storage.dtype is DType.FLOAT32 and storage in builder.created:
                _narrow(storage, builder.work.steps[first_step:], builder.features)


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


def _is_far(place: Place, features: Features) -> bool:
    """Whether shaders reach it across a bus."""
    return place is Place.HOST and not features.unified_memory


def _deliver(builder: Builder, value: Lowered, place: Place) -> Lowered:
    if not isinstance(value, Tensor):
        return value
    output = Tensor(Storage(value.dtype, value.numel, place), value.dtype, value.shape)
    if _is_far(place, builder.features) and value.dtype.bits < 32:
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
