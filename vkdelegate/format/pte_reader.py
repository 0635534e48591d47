"""Reads ExecuTorch's containers: programs (.pte) and the weights kept beside them (.ptd).

Every index is checked here, so users of the result need not. Weights are views of the source and
are never copied.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import TypeVar

from vkdelegate.errors import FormatError
from vkdelegate.format import flatbuffer
from vkdelegate.format.flatbuffer import Table
from vkdelegate.format.pte import (
    CONTROL_FLOW,
    SCALAR_TYPES,
    DelegateCall,
    KernelCall,
    Method,
    Program,
    References,
    Tensor,
    Value,
    storage_type,
)
from vkdelegate.format.pte_layout import (
    DATA_SEGMENTS_AT,
    EXTERNAL_LOCATION,
    FIRST_FIELD,
    PROGRAM_SEGMENTS_AT,
    AllocationField,
    BlobField,
    CallField,
    ChainField,
    DataFileField,
    DelegateField,
    ExtraField,
    InstructionKind,
    LayoutField,
    MoveField,
    NamedField,
    OperatorField,
    PlanField,
    ProgramField,
    SegmentField,
    SubsegmentsField,
    TensorField,
    TreesField,
    UnionField,
    ValueKind,
)
from vkdelegate.format.source import Source

T = TypeVar("T")

_MAX_RANK = 16  # ExecuTorch's own limit
_MISTAKEN_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a .pt or .pt2 file. Export it with vkdelegate.export",
    b"vers": "text, such as a Git LFS pointer. Fetch the real file",
}


def read_program(source: Source) -> Program:
    root = _open(source, b"ET12", "an ExecuTorch program (.pte)")
    has_header = bytes(source.data[8:12]) == b"eh00"
    base = _header_word(source, PROGRAM_SEGMENTS_AT) if has_header else 0
    segments = _segments(source, root.tables(ProgramField.SEGMENTS), base)
    reader = _MethodReader(root, segments)
    methods = [reader.method(plan) for plan in root.tables(ProgramField.PLANS)]
    if not methods:
        raise source.damaged("it has no methods")
    if len({method.name for method in methods}) < len(methods):
        raise source.damaged("two of its methods have the same name")
    named_data = _named(root.tables(ProgramField.NAMED_DATA), segments)
    return Program({method.name: method for method in methods}, named_data)


def read_data(source: Source) -> dict[str, memoryview]:
    """The named blobs of a .ptd file."""
    root = _open(source, b"FT01", "an ExecuTorch data file (.ptd)")
    if bytes(source.data[8:12]) != b"FH01":
        raise source.damaged("its header is missing")
    base = _header_word(source, DATA_SEGMENTS_AT)
    segments = _segments(source, root.tables(DataFileField.SEGMENTS), base)
    return _named(root.tables(DataFileField.NAMED_DATA), segments)


def read_layouts(source: Source) -> dict[str, tuple[str, tuple[int, ...], tuple[int, ...]]]:
    """The type, shape and order of dimensions of those blobs of a .ptd that declare them."""
    layouts = {}
    for entry in flatbuffer.root(source.data, b"FT01", source.name).tables(
        DataFileField.NAMED_DATA
    ):
        if layout := entry.table(NamedField.LAYOUT):
            dtype = _type_name(layout.scalar(LayoutField.TYPE, "b"))
            shape = layout.scalars(LayoutField.SIZES, "i")
            dim_order = layout.scalars(LayoutField.DIM_ORDER, "B")
            layouts[entry.string(NamedField.KEY)] = dtype, shape, dim_order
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
    if version := root.scalar(ProgramField.VERSION, "I"):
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
    extents = [[table.scalar(slot, "Q") for slot in SegmentField] for table in tables]
    if not base and any(size for _, size in extents):
        raise source.damaged("it has segments, but no header that says where")
    return [source.slice(base + offset if size else 0, size) for offset, size in extents]


def _named(tables: list[Table], segments: list[memoryview]) -> dict[str, memoryview]:
    named: dict[str, memoryview] = {}
    for table in tables:
        key = table.string(NamedField.KEY)
        data = _pick(table, segments, table.scalar(NamedField.SEGMENT, "I"), "segment")
        if named.setdefault(key, data) is not data:
            raise table.damaged(f"two of its weights have the key {key!r}")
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
        self._inline_constants, self._inline_blobs = (
            [table.blob(FIRST_FIELD) for table in root.tables(slot)]
            for slot in (ProgramField.INLINE_CONSTANTS, ProgramField.INLINE_BLOBS)
        )
        constants = root.table(ProgramField.CONSTANTS)
        self._constants = self._subsegments(constants) if constants else (0, ())
        if self._inline_constants and self._constants[1]:
            raise root.damaged("it has constants both inline and in a segment")
        self._initial_states = [
            self._subsegments(table) for table in root.tables(ProgramField.INITIAL_STATES)
        ]

    def method(self, plan: Table) -> Method:
        tables = plan.tables(PlanField.VALUES)
        count = len(tables)
        operators = [
            ".".join(filter(None, map(op.string, OperatorField)))
            for op in plan.tables(PlanField.OPERATORS)
        ]
        delegates = [self._delegate(table) for table in plan.tables(PlanField.DELEGATES)]
        instructions: list[KernelCall | DelegateCall] = []
        for chain in plan.tables(PlanField.CHAINS):
            for instruction in chain.tables(ChainField.INSTRUCTIONS):
                if call := self._instruction(instruction, operators, delegates):
                    _indices(instruction, call.args, count)
                    instructions.append(call)
        trees = plan.table(PlanField.TREES)
        return Method(
            name=plan.string(PlanField.NAME),
            values=[self._value(table, count) for table in tables],
            inputs=_indices(plan, plan.scalars(PlanField.INPUTS, "i"), count),
            outputs=_indices(plan, plan.scalars(PlanField.OUTPUTS, "i"), count),
            instructions=instructions,
            input_tree=trees.string(TreesField.INPUTS) if trees else "",
            output_tree=trees.string(TreesField.OUTPUTS) if trees else "",
        )

    @staticmethod
    def _subsegments(table: Table) -> tuple[int, tuple[int, ...]]:
        segment = table.scalar(SubsegmentsField.SEGMENT, "I")
        return segment, table.scalars(SubsegmentsField.OFFSETS, "Q")

    def _delegate(self, table: Table) -> tuple[str, memoryview]:
        reference = table.required_table(DelegateField.BLOB)
        stores = self._inline_blobs, self._segments
        store = _pick(table, stores, reference.scalar(BlobField.LOCATION, "b"), "kind of storage")
        blob = _pick(table, store, reference.scalar(BlobField.INDEX, "I"), "delegate blob")
        return table.string(DelegateField.BACKEND), blob

    @staticmethod
    def _instruction(
        table: Table, operators: list[str], delegates: list[tuple[str, memoryview]]
    ) -> KernelCall | DelegateCall | None:
        call = table.required_table(UnionField.BODY)
        first = call.scalar(FIRST_FIELD, "i")
        match table.scalar(UnionField.KIND, "B"):
            case InstructionKind.KERNEL:
                operator = _pick(table, operators, first, "operator")
                return KernelCall(operator, call.scalars(CallField.ARGS, "i"))
            case InstructionKind.DELEGATE:
                backend, blob = _pick(table, delegates, first, "delegate")
                return DelegateCall(backend, blob, call.scalars(CallField.ARGS, "i"))
            case InstructionKind.MOVE:
                return KernelCall(CONTROL_FLOW, (first, call.scalar(MoveField.DESTINATION, "i")))
            case InstructionKind.JUMP:
                return KernelCall(CONTROL_FLOW, (first,))
            case InstructionKind.FREE:
                return None
            case kind:
                raise table.damaged(f"it has an instruction of unknown kind {kind}")

    def _value(self, table: Table, count: int) -> Value:
        kind = table.scalar(UnionField.KIND, "B")
        if kind == ValueKind.NONE:
            return None
        body = table.required_table(UnionField.BODY)
        match kind:
            case ValueKind.INT:
                return int(body.scalar(FIRST_FIELD, "q"))
            case ValueKind.BOOL:
                return bool(body.scalar(FIRST_FIELD, "?"))
            case ValueKind.FLOAT:
                return float(body.scalar(FIRST_FIELD, "d"))
            case ValueKind.TENSOR:
                return self._tensor(body)
            case ValueKind.STRING:
                return body.string(FIRST_FIELD)
            case ValueKind.INTS | ValueKind.TENSORS | ValueKind.OPTIONAL_TENSORS:
                items = body.scalars(FIRST_FIELD, "q" if kind == ValueKind.INTS else "i")
                _indices(table, tuple(i for i in items if i != -1), count)
                return References(items)
            case ValueKind.FLOATS | ValueKind.BOOLS:
                return body.scalars(FIRST_FIELD, "d" if kind == ValueKind.FLOATS else "?")
        raise table.damaged(f"it has a value of unknown kind {kind}")

    def _tensor(self, table: Table) -> Tensor:
        code = table.scalar(TensorField.TYPE, "b")
        dtype = _type_name(code)
        shape = table.scalars(TensorField.SIZES, "i")
        dim_order = table.scalars(TensorField.DIM_ORDER, "B")
        if len(shape) > _MAX_RANK or min(shape, default=0) < 0:
            raise table.damaged(f"it has a tensor of shape {shape[: _MAX_RANK + 1]}")
        is_offset = table.scalar(TensorField.STORAGE_OFFSET, "i")
        if sorted(dim_order) != list(range(len(shape))) or is_offset:
            raise table.damaged(f"a tensor of shape {shape} has an impossible layout")
        allocation = table.table(TensorField.ALLOCATION)
        extra = table.table(TensorField.EXTRA)
        external = (extra and extra.scalar(ExtraField.LOCATION, "b")) == EXTERNAL_LOCATION
        data = None
        index = table.scalar(TensorField.DATA, "I")
        if index and not external and code in SCALAR_TYPES:
            size = math.prod(shape) * storage_type(dtype).itemsize
            group = extra.scalar(ExtraField.STATE_GROUP, "Q") if extra else 0
            data = self._tensor_data(table, index, group if allocation else None)[:size]
            if len(data) < size:
                raise table.damaged(f"a constant of {size} bytes has only {len(data)}")
        arena, low, high = (
            allocation.scalar(slot, "I") if allocation else 0 for slot in AllocationField
        )
        return Tensor(
            dtype=dtype,
            shape=shape,
            dim_order=dim_order,
            dynamic=table.scalar(TensorField.DYNAMISM, "b") != 0,
            name=extra.string(ExtraField.NAME) if extra else "",
            data=data,
            external=external,
            arena=arena if allocation else None,
            offset=low | high << 32,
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
