"""Reads ExecuTorch's containers: programs (.pte) and the weights kept beside them (.ptd).

Slot numbers follow ExecuTorch's `program.fbs` and `flat_tensor.fbs`. Every index is checked here,
so users of the result need not. Weights are views of the source and are never copied.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from vkdelegate.errors import FormatError, UnsupportedError
from vkdelegate.format import flatbuffer
from vkdelegate.format.flatbuffer import Table
from vkdelegate.format.source import Source

T = TypeVar("T")

SCALAR_TYPES = {
    0: "uint8",
    1: "int8",
    2: "int16",
    3: "int32",
    4: "int64",
    5: "float16",
    6: "float32",
    7: "float64",
    11: "bool",
    15: "bfloat16",
    27: "uint16",
    28: "uint32",
    29: "uint64",
}
CONTROL_FLOW = "control flow"
_MAX_RANK = 16  # ExecuTorch's own limit
_SHARED_ARENA = 2  # where its memory planner puts shared mutable buffers
_MISTAKEN_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a .pt or .pt2 file. Export it with vkdelegate.export",
    b"vers": "text, such as a Git LFS pointer. Fetch the real file",
}


def storage_type(dtype: str) -> np.dtype[Any]:
    """The NumPy type that holds elements of this name. bfloat16 is held as its bits."""
    if dtype not in SCALAR_TYPES.values():
        raise UnsupportedError(f"Tensors of {dtype} cannot cross into Python. Cast them first.")
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def arrange(elements: NDArray[Any], shape: Sequence[int], dim_order: Sequence[int]) -> NDArray[Any]:
    """A view of flat `elements` as a tensor whose axes lie in memory in `dim_order`."""
    stored = elements.reshape([shape[axis] for axis in dim_order])
    return stored.transpose([dim_order.index(axis) for axis in range(len(shape))])


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]  # upper bounds, if `dynamic`
    dim_order: tuple[int, ...]
    dynamic: bool
    name: str  # of a buffer or an external constant, where the file keeps it
    data: memoryview | None  # a constant's bytes, or a buffer's first ones
    external: bool  # the bytes are in a .ptd, under `name`
    arena: int | None  # which of ExecuTorch's planned allocations holds it
    offset: int = 0  # where in that


@dataclass(frozen=True)
class References:
    """A list whose items are other values of the method. -1 stands for None."""

    indices: tuple[int, ...]


Value: TypeAlias = "Tensor | References | tuple[float, ...] | bool | int | float | str | None"


@dataclass(frozen=True)
class KernelCall:
    """An operator outside any delegate, such as `aten::add.out`."""

    operator: str
    args: tuple[int, ...]


@dataclass(frozen=True)
class DelegateCall:
    backend: str
    blob: memoryview
    args: tuple[int, ...]  # inputs, then results


@dataclass(frozen=True)
class Method:
    name: str
    values: list[Value]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # inputs that the method changes, then its results
    instructions: list[KernelCall | DelegateCall]
    input_tree: str
    output_tree: str

    @property
    def shares_buffers(self) -> bool:
        """Whether ExecuTorch keeps buffers of this method where other methods see them too."""
        return any(
            isinstance(v, Tensor) and v.name and v.arena == _SHARED_ARENA for v in self.values
        )


@dataclass(frozen=True)
class Program:
    methods: dict[str, Method]
    named_data: dict[str, memoryview]


def read_program(source: Source) -> Program:
    root = _open(source, b"ET12", "an ExecuTorch program (.pte)")
    has_header = bytes(source.data[8:12]) == b"eh00"
    base = _header_word(source, 24) if has_header else 0
    segments = _segments(source, root.tables(4), base)
    reader = _MethodReader(root, segments)
    methods = [reader.method(plan) for plan in root.tables(1)]
    if not methods:
        raise source.damaged("it has no methods")
    if len({method.name for method in methods}) < len(methods):
        raise source.damaged("two of its methods have the same name")
    return Program({method.name: method for method in methods}, _named(root.tables(7), segments))


def read_data(source: Source) -> dict[str, memoryview]:
    """The named blobs of a .ptd file."""
    root = _open(source, b"FT01", "an ExecuTorch data file (.ptd)")
    if bytes(source.data[8:12]) != b"FH01":
        raise source.damaged("its header is missing")
    return _named(root.tables(2), _segments(source, root.tables(1), _header_word(source, 32)))


def read_layouts(source: Source) -> dict[str, tuple[str, tuple[int, ...], tuple[int, ...]]]:
    """The type, shape and order of dimensions of those blobs of a .ptd that declare them."""
    layouts = {}
    for entry in flatbuffer.root(source.data, b"FT01", source.name).tables(2):
        if layout := entry.table(2):
            dtype = _type_name(layout.scalar(0, "b"))
            layouts[entry.string(0)] = dtype, layout.scalars(1, "i"), layout.scalars(2, "B")
    return layouts


def _type_name(code: int) -> str:
    return SCALAR_TYPES.get(code, f"scalar type {code}")


def _open(source: Source, identifier: bytes, kind: str) -> Table:
    found = bytes(source.data[4:8])
    if found != identifier:
        if found[:2] == identifier[:2] and found[2:].isdigit():
            raise _other_version(source, found.decode())
        hint = _MISTAKEN_FORMATS.get(bytes(source.data[:4]))
        advice = f"It looks like {hint}." if hint else "Check the path, or export it again."
        raise FormatError(f"{source.name} is not {kind}. {advice}")
    root = flatbuffer.root(source.data, identifier, source.name)
    if version := root.scalar(0, "I"):
        raise _other_version(source, version)
    return root


def _other_version(source: Source, version: object) -> FormatError:
    return FormatError(
        f"{source.name} has version {version} of ExecuTorch's format, which this release cannot "
        "read. Upgrade vkdelegate, or export it again."
    )


def _header_word(source: Source, position: int) -> int:
    return int(struct.unpack("<Q", source.slice(position, 8))[0])


def _segments(source: Source, tables: list[Table], base: int) -> list[memoryview]:
    extents = [(table.scalar(0, "Q"), table.scalar(1, "Q")) for table in tables]
    if not base and any(size for _, size in extents):
        raise source.damaged("it has segments, but no header that says where")
    return [source.slice(base + offset if size else 0, size) for offset, size in extents]


def _named(tables: list[Table], segments: list[memoryview]) -> dict[str, memoryview]:
    named: dict[str, memoryview] = {}
    for table in tables:
        data = _pick(table, segments, table.scalar(1, "I"), "segment")
        if named.setdefault(table.string(0), data) is not data:
            raise table.damaged(f"two of its weights have the key {table.string(0)!r}")
    return named


def _pick(table: Table, items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise table.damaged(f"it refers to {what} {index}, but has {len(items)}")
    return items[index]


def _indices(table: Table, indices: tuple[int, ...], count: int) -> tuple[int, ...]:
    for index in indices:
        _pick(table, range(count), index, "value")
    return indices


class _MethodReader:
    """Reads execution plans against the data that they share."""

    def __init__(self, root: Table, segments: list[memoryview]) -> None:
        self._segments = segments
        self._inline_constants = [table.blob(0) for table in root.tables(2)]
        self._inline_blobs = [table.blob(0) for table in root.tables(3)]
        constants = root.table(5)
        self._constants = self._subsegments(constants) if constants else (0, ())
        if self._inline_constants and self._constants[1]:
            raise root.damaged("it has constants both inline and in a segment")
        self._initial_states = [self._subsegments(table) for table in root.tables(6)]

    def method(self, plan: Table) -> Method:
        tables = plan.tables(2)
        count = len(tables)
        operators = [".".join(filter(None, (op.string(0), op.string(1)))) for op in plan.tables(6)]
        delegates = [self._delegate(table) for table in plan.tables(7)]
        instructions: list[KernelCall | DelegateCall] = []
        for chain in plan.tables(5):
            for instruction in chain.tables(2):
                if call := self._instruction(instruction, operators, delegates):
                    _indices(instruction, call.args, count)
                    instructions.append(call)
        trees = plan.table(1)
        return Method(
            name=plan.string(0),
            values=[self._value(table, count) for table in tables],
            inputs=_indices(plan, plan.scalars(3, "i"), count),
            outputs=_indices(plan, plan.scalars(4, "i"), count),
            instructions=instructions,
            input_tree=trees.string(0) if trees else "",
            output_tree=trees.string(1) if trees else "",
        )

    @staticmethod
    def _subsegments(table: Table) -> tuple[int, tuple[int, ...]]:
        return table.scalar(0, "I"), table.scalars(1, "Q")

    def _delegate(self, table: Table) -> tuple[str, memoryview]:
        reference = table.required_table(1)
        stores = self._inline_blobs, self._segments
        store = _pick(table, stores, reference.scalar(0, "b"), "kind of storage")
        return table.string(0), _pick(table, store, reference.scalar(1, "I"), "delegate blob")

    @staticmethod
    def _instruction(
        table: Table, operators: list[str], delegates: list[tuple[str, memoryview]]
    ) -> KernelCall | DelegateCall | None:
        call = table.required_table(1)
        first = call.scalar(0, "i")
        match table.scalar(0, "B"):
            case 1:
                return KernelCall(_pick(table, operators, first, "operator"), call.scalars(1, "i"))
            case 2:
                backend, blob = _pick(table, delegates, first, "delegate")
                return DelegateCall(backend, blob, call.scalars(1, "i"))
            case 3:  # a move
                return KernelCall(CONTROL_FLOW, (first, call.scalar(1, "i")))
            case 4:  # a conditional jump
                return KernelCall(CONTROL_FLOW, (first,))
            case 5:  # frees a tensor early
                return None
            case kind:
                raise table.damaged(f"it has an instruction of unknown kind {kind}")

    def _value(self, table: Table, count: int) -> Value:
        kind = table.scalar(0, "B")
        if kind == 1:
            return None
        body = table.required_table(1)
        match kind:
            case 2:
                return int(body.scalar(0, "q"))
            case 3:
                return bool(body.scalar(0, "?"))
            case 4:
                return float(body.scalar(0, "d"))
            case 5:
                return self._tensor(body)
            case 6:
                return body.string(0)
            case 7 | 10 | 11:  # integers, tensors, and tensors with -1 for None
                items = body.scalars(0, "q" if kind == 7 else "i")
                _indices(table, tuple(i for i in items if i != -1), count)
                return References(items)
            case 8 | 9:
                return body.scalars(0, "d" if kind == 8 else "?")
        raise table.damaged(f"it has a value of unknown kind {kind}")

    def _tensor(self, table: Table) -> Tensor:
        code = table.scalar(0, "b")
        dtype = _type_name(code)
        shape, dim_order = table.scalars(2, "i"), table.scalars(3, "B")
        if len(shape) > _MAX_RANK or min(shape, default=0) < 0:
            raise table.damaged(f"it has a tensor of shape {shape[: _MAX_RANK + 1]}")
        if sorted(dim_order) != list(range(len(shape))) or table.scalar(1, "i"):
            raise table.damaged(f"a tensor of shape {shape} has an impossible layout")
        allocation, extra = table.table(6), table.table(9)
        external = extra is not None and extra.scalar(2, "b") == 1
        data = None
        if (index := table.scalar(5, "I")) and not external and code in SCALAR_TYPES:
            size = math.prod(shape) * storage_type(dtype).itemsize
            group = None if allocation is None else extra.scalar(0, "Q") if extra else 0
            data = self._tensor_data(table, index, group)[:size]
            if len(data) < size:
                raise table.damaged(f"a constant of {size} bytes has only {len(data)}")
        return Tensor(
            dtype=dtype,
            shape=shape,
            dim_order=dim_order,
            dynamic=table.scalar(8, "b") != 0,
            name=extra.string(1) if extra else "",
            data=data,
            external=external,
            arena=allocation.scalar(0, "I") if allocation else None,
            offset=allocation.scalar(1, "I") | allocation.scalar(2, "I") << 32 if allocation else 0,
        )

    def _tensor_data(self, table: Table, index: int, state_group: int | None) -> memoryview:
        """The bytes from a tensor's start to the end of whatever holds it."""
        if state_group is not None:
            segment, offsets = _pick(table, self._initial_states, state_group, "state segment")
        elif self._inline_constants:
            return _pick(table, self._inline_constants, index, "constant")
        else:
            segment, offsets = self._constants
        offset = _pick(table, offsets, index, "constant")
        return _pick(table, self._segments, segment, "segment")[offset:]
