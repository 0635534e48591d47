"""Reads a blob of ExecuTorch's Vulkan backend from untrusted bytes, as it stands.

Slot numbers follow that backend's `schema.fbs`. Every index is checked here.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import TypeAlias

from vkdelegate.errors import FormatError, UnsupportedError, plain
from vkdelegate.format import flatbuffer
from vkdelegate.format.blob import BACKEND_ID as OUR_BACKEND_ID
from vkdelegate.format.blob_checks import MAX_RANK, WHAT, check_counts, damaged
from vkdelegate.format.dtypes import DType
from vkdelegate.format.flatbuffer import Table
from vkdelegate.format.pte import References

BACKEND_ID = "VulkanBackend"
BACKEND_IDS = (OUR_BACKEND_ID, BACKEND_ID)  # all whose delegates we run

# The magic and the header's size; then where the flatbuffer and the inline constants lie.
_HEADER = struct.Struct("<4x4sHIIIQ")
_TYPES = {
    0: DType.BOOL,
    1: DType.UINT8,
    2: DType.INT8,
    3: DType.INT32,
    4: DType.FLOAT16,
    5: DType.FLOAT32,
    7: DType.INT64,
}
_FLOAT64 = 6
_UNSET = 127


@dataclass(frozen=True)
class Tensor:
    dtype: DType
    host_dtype: DType  # float32 where `force_fp16` has made `dtype` float16
    shape: tuple[int, ...]  # upper bounds, where sizes are dynamic
    data: str | memoryview | None  # a constant's key in the named-data store, or its bytes


@dataclass(frozen=True)
class SymInt:
    """An integer that is known only during a call."""


Value: TypeAlias = "Tensor | SymInt | References | tuple[float, ...] | bool | float | str | None"


@dataclass(frozen=True)
class Operation:
    op: str
    args: tuple[int, ...]
    result: int


@dataclass(frozen=True)
class Blob:
    values: list[Value]
    calls: list[Operation]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def data_keys(self) -> set[str]:
        return {v.data for v in self.values if isinstance(v, Tensor) and isinstance(v.data, str)}


def read_blob(data: memoryview) -> Blob:
    body, inline = _sections(data)
    root = flatbuffer.root(body, b"VK00", WHAT)
    count = root.length(2)
    check_counts(root.length(1), count, 0)
    constants = [_constant(table, inline) for table in root.tables(5)]
    return Blob(
        values=[_value(table, count, constants) for table in root.tables(2)],
        calls=[_call(table, count) for table in root.tables(1)],
        inputs=_indices(root.scalars(3, "I"), count),
        outputs=_indices(root.scalars(4, "I"), count),
    )


def _sections(data: memoryview) -> tuple[memoryview, memoryview]:
    if len(data) < _HEADER.size:
        raise damaged(f"it holds only {len(data)} bytes")
    magic, header_size, start, size, inline_start, inline_size = _HEADER.unpack_from(data)
    if magic[:2] == b"VH" and magic[2:].isdigit() and magic != b"VH00":
        raise FormatError(f"{WHAT} has the header {magic.decode()}, but only VH00 can be read.")
    if magic != b"VH00" or header_size != _HEADER.size:
        raise damaged("it does not start with the header of ExecuTorch's Vulkan backend")
    if max(start + size, inline_size and inline_start + inline_size) > len(data):
        raise damaged(f"it is cut short at {len(data)} bytes")
    return data[start : start + size], data[inline_start : inline_start + inline_size]


def _indices(indices: tuple[int, ...], count: int) -> tuple[int, ...]:
    for index in indices:
        if not 0 <= index < count:
            raise damaged(f"it refers to value {index}, but has {count}")
    return indices


def _constant(table: Table, inline: memoryview) -> str | memoryview:
    start, size = table.scalar(0, "Q"), table.scalar(1, "Q")
    if key := table.string(2):
        return key
    if size and start + size > len(inline):
        raise damaged("a constant lies beyond its end")
    return inline[start : start + size]


def _call(table: Table, count: int) -> Operation:
    name = plain(table.string(1)).replace("::", ".").removesuffix(".default")
    indices = _indices(table.scalars(2, "i"), count)
    if not indices:
        raise damaged(f"its call of {name} has no result")
    return Operation(name, indices[:-1], indices[-1])


def _value(table: Table, count: int, constants: list[str | memoryview]) -> Value:
    kind = table.scalar(0, "B")
    if kind == 1:
        return None
    body = table.required_table(1)
    match kind:
        case 2:
            return int(body.scalar(0, "q"))
        case 3:
            return float(body.scalar(0, "d"))
        case 4:
            return bool(body.scalar(0, "?"))
        case 5:
            return _tensor(body, constants)
        case 6 | 7 | 8:
            return body.scalars(0, "qd?"[kind - 6])
        case 9:
            return References(_indices(body.scalars(0, "i"), count))
        case 10:
            return body.string(0)
        case 11:
            return SymInt()
    raise damaged(f"it has a value of unknown kind {kind}")


def _tensor(table: Table, constants: list[str | memoryview]) -> Tensor:
    if table.length(1) > MAX_RANK:
        raise damaged(f"it has a tensor of rank {table.length(1)}")
    constant = table.scalar(2, "i")
    if constant >= len(constants):
        raise damaged(f"it refers to constant {constant}, but has {len(constants)}")
    code, host_code = table.scalar(0, "b"), table.scalar(6, "b", _UNSET)
    return Tensor(
        _dtype(code),
        _dtype(code if host_code == _UNSET else host_code),
        table.scalars(1, "I"),
        None if constant < 0 else constants[constant],
    )


def _dtype(code: int) -> DType:
    if code == _FLOAT64:
        raise UnsupportedError(
            f"{WHAT} holds float64, which does not run on the GPU. Export it with downcast_64_bit."
        )
    if code not in _TYPES:
        raise damaged(f"it has a tensor of unknown type {code}")
    return _TYPES[code]
