"""Builds a plain graph call by call, with the constants that it needs."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from vkdelegate.compiler.rewrites.matching import Matcher, rewrite
from vkdelegate.errors import missing_weight_error
from vkdelegate.format import blob_checks
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Extent, Graph, Node, Ref, Role, Symbol, Value
from vkdelegate.importer.precision import with_halves
from vkdelegate.importer.scalings import scale_scores

_MOST_ARGUMENTS = 16_000_000  # calls can share a list, so a small file can hold far more


class Store(Protocol):
    """The named-data store."""

    def get(self, key: str, /) -> memoryview | None: ...

    def __setitem__(self, key: str, data: memoryview, /) -> None: ...


class Writer:
    """`scope` keeps this graph's state apart from that of others."""

    def __init__(self, store: Store, scope: str) -> None:
        self.matcher = Matcher(Graph())  # for rules that look back at earlier calls
        self.graph = self.matcher.rewritten
        self.layer = ""  # of the calls that follow
        self.half = False  # the file asks for float16
        self.numbers: dict[Ref, Any] = {}  # what constants of rank 0 hold
        self._store, self._scope = store, scope
        self._known: dict[object, Any] = {}
        self._arguments = 0

    def value(self, ref: Ref) -> Value:
        return self.graph.values[ref.index]

    def is_tensor(self, argument: object) -> bool:
        return isinstance(argument, Ref) and self.value(argument).role is not Role.SCALAR

    def spend(self, arguments: int) -> None:
        self._arguments += arguments
        if self._arguments > _MOST_ARGUMENTS:
            raise blob_checks.damaged("it describes far more data than it holds")

    def calls(
        self, op: str, args: Sequence[Any], types: Sequence[DType], role: Role = Role.TENSOR
    ) -> tuple[Ref, ...]:
        """A call's results. Equal calls become one, which lets layers on one input merge."""
        key = (op, repr(args), *types)
        if key not in self._known:
            self._known[key] = self._append(op, args, [Value("", t, role=role) for t in types])
        results: tuple[Ref, ...] = self._known[key]
        return results

    def aten(self, name: str, *args: Any, dtype: DType | None = None) -> Ref:
        """By default the result has the type of the first tensor."""
        if dtype is None:
            dtype = self.value(args[0][0] if isinstance(args[0], tuple) else args[0]).dtype
        return self.calls(f"aten.{name}", args, [dtype])[0]

    def number(self, op: str, *args: Any, dtype: DType = DType.INT64) -> Ref:
        return self.calls(op, args, [dtype], Role.SCALAR)[0]

    def size(self, x: Ref, dim: int) -> Ref:
        return self.number("aten.sym_size.int", x, dim)

    def cast(self, x: Ref, dtype: DType) -> Ref:
        if self.value(x).dtype is dtype:
            return x
        result = self.aten("_to_copy", x, dtype, dtype=dtype)
        if x in self.numbers and dtype is DType.FLOAT32:
            self.numbers[result] = float(self.numbers[x])
        return result

    def constant(
        self, data: str | memoryview, shape: tuple[int, ...], dtype: DType, stored: DType
    ) -> Ref:
        """`data` is a key of the store, or bytes to put there."""
        key = data if isinstance(data, str) else hashlib.sha256(data).hexdigest()
        if not isinstance(data, str):
            self._store[key] = memoryview(bytes(data))
        narrower = None if stored is dtype else stored
        value = Value(key[:12], dtype, shape, Role.CONSTANT, key, narrower)
        if value not in self._known:
            self._known[value] = ref = Ref(self.graph.add_value(value))
            if not shape and stored is not DType.BFLOAT16 and self._store.get(key) is not None:
                self.numbers[ref] = self.elements(ref).item()
        result: Ref = self._known[value]
        return result

    def array(self, elements: NDArray[Any], dtype: DType) -> Ref:
        stored = DType[elements.dtype.name.upper()]
        return self.constant(memoryview(elements.tobytes()), elements.shape, dtype, stored)

    def elements(self, constant: Ref) -> NDArray[Any]:
        value = self.value(constant)
        stored = value.stored_type
        shape = [size for size in value.shape if isinstance(size, int)]
        data = self._store.get(value.data_key)
        if data is None:
            raise missing_weight_error(value.name)
        if len(data) != stored.byte_size(prod(shape)):
            raise blob_checks.damaged(f"a constant of shape {shape} has {len(data)} bytes")
        return np.frombuffer(data, stored.numpy).reshape(shape)

    def state(self, like: Value) -> Ref:
        name = f"{self._scope}/{len(self.graph.values)}"
        return Ref(self.graph.add_value(replace(like, name=name, role=Role.STATE)))

    def update(self, state: Ref, new: Ref) -> None:
        self.graph.updates.append((state.index, new.index))

    def input(self, name: str, dtype: DType, shape: tuple[int, ...] | None, dynamic: bool) -> Ref:
        """A number if there is no shape."""
        self.graph.inputs.append(self.graph.add_value(self._declare(name, dtype, shape, dynamic)))
        return Ref(self.graph.inputs[-1])

    def output(self, x: Any, dtype: DType, shape: tuple[int, ...] | None, dynamic: bool) -> None:
        if self.is_tensor(x) != (shape is not None):
            raise blob_checks.damaged("it returns a number for a tensor, or the reverse")
        self.layer = "output"
        declared = self._declare(f"output{len(self.graph.outputs)}", dtype, shape, dynamic)
        op, x = ("sym.pos", x) if shape is None else ("aten.clone", self.cast(x, dtype))
        self.graph.outputs.append(self._append(op, (x,), [declared])[0].index)

    def finish(self) -> Graph:
        graph = _without_dead_parts(rewrite(self.graph, scale_scores))
        blob_checks.check_graph(graph)
        return with_halves(graph, self.elements) if self.half else graph

    def _declare(
        self, name: str, dtype: DType, shape: tuple[int, ...] | None, dynamic: bool
    ) -> Value:
        """The file says that a tensor is dynamic, but not in which dimensions."""
        if shape is None:
            return Value(name, dtype, role=Role.SCALAR)
        sizes: list[int | Extent] = list(shape)
        for dim, upper in enumerate(shape):
            if dynamic and upper > 1:
                sizes[dim] = Extent(len(self.graph.symbols))
                self.graph.symbols.append(Symbol(f"{name}.{dim}", 1, upper))
        return Value(name, dtype, tuple(sizes))

    def _append(self, op: str, args: Sequence[Any], results: list[Value]) -> tuple[Ref, ...]:
        graph = self.graph
        outputs = tuple(map(graph.add_value, results))
        self.matcher.keep(Node(op, tuple(args), outputs, self.layer))
        blob_checks.check_counts(len(graph.nodes), len(graph.values), len(graph.symbols))
        return tuple(map(Ref, outputs))


def _without_dead_parts(graph: Graph) -> Graph:
    """Drops what rewriting has left unread. Values keep their places."""
    read = {*graph.outputs, *(index for update in graph.updates for index in update)}
    nodes = []
    for node in reversed(graph.nodes):
        if read.intersection(node.outputs):
            read.update(node.inputs())
            nodes.append(node)
    values = [
        Value("", value.dtype) if value.role is Role.CONSTANT and index not in read else value
        for index, value in enumerate(graph.values)
    ]
    return replace(graph, nodes=nodes[::-1], values=values)
