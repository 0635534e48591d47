"""Evaluates a plain graph with PyTorch's own CPU kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torchao.quantization import quant_primitives  # noqa: F401  (these define operators)

from vkdelegate.backend import mxfp4, operators, recurrence, recurrent, rounding  # noqa: F401
from vkdelegate.compiler.nesting import draws
from vkdelegate.errors import UnsupportedError
from vkdelegate.format import flow
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Node, Ref, Role, Value
from vkdelegate.ops import OPERATORS
from vkdelegate.runtime.conversion import to_torch, unwrap
from vkdelegate.runtime.flow import run_call

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_NIBBLES = {
    DType.INT4: [*range(8), *range(-8, 0)],
    DType.FLOAT4_E2M1: [*_E2M1, *(-size for size in _E2M1)],
}


class Reference:
    """One call of a graph, from the state that the file holds. Its bodies must be nested."""

    def __init__(self, graph: Graph, data: Mapping[str, memoryview], inputs: Sequence[Any]) -> None:
        self._graph, self._data = graph, data
        self._inputs = {
            index: to_torch(given, str(graph.values[index].dtype))
            if isinstance(given, np.ndarray)
            else given
            for index, given in zip(graph.inputs, inputs)
        }
        self._last_use = {i: at for at, node in enumerate(graph.nodes) for i in node.inputs()}
        kept = (*graph.outputs, *(new for _, new in graph.updates))
        self._last_use |= dict.fromkeys(kept, len(graph.nodes))

    def steps(self) -> Iterator[dict[int, Any]]:
        """After each node, the results so far that are still needed."""
        live: dict[int, Any] = {}
        for position, node in enumerate(self._graph.nodes):
            call = self._call_nested if node.op in flow.NESTED else _call
            live.update(zip(node.outputs, call(node, self._resolve(node.args, live))))
            live = {i: value for i, value in live.items() if self._last_use.get(i, 0) > position}
            yield live

    def _call_nested(self, node: Node, arguments: list[Any]) -> list[Any]:
        return run_call(node, arguments, self._run_body, torch.stack)

    def _run_body(self, body: flow.Body, inputs: Sequence[Any]) -> list[Any]:
        inner = Reference(body.graph, self._data, inputs)
        *_, live = {}, *inner.steps()
        return [inner._resolve(Ref(index), live) for index in body.graph.outputs]

    def _resolve(self, argument: Any, live: dict[int, Any]) -> Any:
        if isinstance(argument, tuple):
            return [self._resolve(item, live) for item in argument]
        if isinstance(argument, DType):
            return getattr(torch, str(argument))
        if not isinstance(argument, Ref):
            return argument
        value = self._graph.values[argument.index]
        if value.role in (Role.CONSTANT, Role.STATE):
            return self._held(value)
        return (self._inputs if argument.index in self._inputs else live)[argument.index]

    def _held(self, value: Value) -> torch.Tensor:
        dtype = getattr(torch, str(value.dtype))
        shape = [size for size in value.shape if isinstance(size, int)]
        if not value.data_key or 0 in shape:
            return torch.zeros(shape, dtype=dtype)
        raw = torch.frombuffer(bytearray(self._data[value.data_key]), dtype=torch.uint8)
        stored = value.stored_type
        if stored in _NIBBLES:
            codes = torch.stack([raw & 15, raw >> 4], 1).flatten()[: math.prod(shape)]
            return torch.tensor(_NIBBLES[stored], dtype=dtype)[codes.long()].view(shape)
        return raw.view(getattr(torch, str(stored))).to(dtype).view(shape)


def without_draws(
    graph: Graph, data: Mapping[str, memoryview], inputs: Sequence[Any]
) -> tuple[Graph, list[Any]]:
    """The graph and its inputs, with PyTorch's random numbers as further inputs."""
    if any(node.op in flow.NESTED and draws(node) for node in graph.nodes):
        raise UnsupportedError("it draws inside a branch or a loop")
    drawn: dict[int, torch.Tensor] = {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for node, live in zip(graph.nodes, Reference(graph, data, inputs).steps()):
            drawn |= {index: live[index] for index in node.outputs if draws(node) and index in live}
    values = [
        replace(value, shape=tuple(drawn[index].shape)) if index in drawn else value
        for index, value in enumerate(graph.values)
    ]
    nodes = [node for node in graph.nodes if not draws(node)]
    arrays = [unwrap(each.contiguous(), "A draw")[0] for each in drawn.values()]
    fixed = replace(graph, values=values, nodes=nodes, inputs=[*graph.inputs, *drawn])
    return fixed, [*inputs, *arrays]


def _call(node: Node, arguments: list[Any]) -> list[Any]:
    namespace, name, *overload = node.op.split(".")
    if namespace == "sym":
        return [OPERATORS[node.op].lower(None, *arguments)]
    try:
        target = getattr(getattr(getattr(torch.ops, namespace), name), (*overload, "default")[0])
        pairs = list(zip(target._schema.arguments, arguments))
        args = [given for parameter, given in pairs if not parameter.kwarg_only]
        kwargs = {p.name: given for p, given in pairs if p.kwarg_only and given is not None}
        return list(pytree.tree_leaves(target(*args, **kwargs)))
    except (AttributeError, IndexError, RuntimeError, TypeError) as error:
        raise UnsupportedError(f"PyTorch cannot run {node.op} by itself ({error})") from error
