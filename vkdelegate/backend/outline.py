"""Shows FX calls to the precision policy, which reads plain graphs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from vkdelegate.backend import calls
from vkdelegate.backend.calls import Call
from vkdelegate.backend.flow import bodies_of
from vkdelegate.backend.symbols import depends_on_data, example
from vkdelegate.compiler.precision import Evidence, finite_range
from vkdelegate.errors import UnsupportedError
from vkdelegate.format import flow
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Node, Ref, Role, Value


class Outline:
    """All of a program's calls as a plain graph, whether or not the GPU can run them.

    Folded calls are among them, since a constant may be wide because of how it was made. `changed`
    holds calls to use in place of the program's own.
    """

    def __init__(self, program: ExportedProgram, changed: Mapping[fx.Node, Call]) -> None:
        graph = Graph()
        self.evidence = Evidence(graph)
        self._values: dict[fx.Node, tuple[int, ...]] = {}
        for node in program.graph.nodes:
            if calls.is_getitem(node):
                position: Any = node.args[1]
                self._values[node] = self._values[calls.producer(node)][position:][:1]
                continue
            self._values[node] = results = tuple(map(self._add_value, calls.results(node)))
            if calls.name_of(node) in flow.MARKERS:
                self._add_marker(node, results)
            elif node.op == "call_function":
                call = changed.get(node) or _describe(node)
                graph.nodes.append(Node(call.op, call.arguments(self._argument), results))

    def values(self, nodes: Iterable[Any]) -> list[int]:
        return [index for node in nodes for index in self._values.get(node, ())]

    def nodes(self, values: Container[int]) -> set[fx.Node]:
        return {node for node, own in self._values.items() if any(i in values for i in own)}

    def set_contents(self, node: fx.Node, tensor: torch.Tensor) -> None:
        (index,) = self._values[node]
        if tensor.dtype is torch.float32 or (tensor.numel() == 1 and not tensor.is_complex()):
            self.evidence.ranges[index] = finite_range(tensor.float().numpy(force=True))

    def set_state(self, node: fx.Node, name: str) -> None:
        (index,), values = self._values[node], self.evidence.graph.values
        values[index] = replace(values[index], name=name, role=Role.STATE)

    def add_update(self, old: fx.Node, new: fx.Node) -> None:
        self.evidence.graph.updates += zip(self._values[old], self._values[new])

    def _add_marker(self, node: fx.Node, results: tuple[int, ...]) -> None:
        """As a call for each tensor that it hands on, so that none tells on the others."""
        nodes, bodies = self.evidence.graph.nodes, bodies_of(node)
        if not bodies:
            operands = self.values(each for group in list[Any](node.args) for each in group)
            nodes += [Node("aten.alias", (Ref(a),), (b,)) for a, b in zip(operands, results[1:])]
            return
        ends = [self.values(body.results) for body in bodies]
        for result, *sources in zip(results, *ends):
            nodes.append(Node("aten.cat", (tuple(map(Ref, sources)), 0), (result,)))
        count: Any = {flow.SCAN: node.args[2], flow.WHILE: len(results)}.get(calls.name_of(node), 0)
        self.evidence.carries += zip(self._values[bodies[0].start][1:], ends[0][:count])

    def _argument(self, node: fx.Node) -> Ref | None:
        return next(map(Ref, self._values[node]), None)

    def _add_value(self, result: Any) -> int:
        graph = self.evidence.graph
        if not isinstance(result, torch.Tensor):
            dtype = DType.FLOAT32 if isinstance(result, float | torch.SymFloat) else DType.INT64
            return graph.add_value(Value("", dtype, role=Role.SCALAR))
        # float64 and complex numbers pass on what floats do, but are never rounded themselves.
        dtype = calls.DTYPES.get(result.dtype, DType.FLOAT32)
        index = graph.add_value(Value("", DType.FLOAT32 if dtype.is_composite else dtype))
        if dtype.is_composite:
            self.evidence.exact.add(index)
        if not depends_on_data(result):
            self.evidence.shapes[index] = tuple(map(example, result.shape))
        return index


def _describe(node: fx.Node) -> Call:
    try:
        return calls.describe(node)
    except UnsupportedError:
        return Call("unknown", {"operands": tuple(node.all_input_nodes)})
