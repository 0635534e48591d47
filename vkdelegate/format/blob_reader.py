"""Reads a blob from untrusted bytes. Every fault is a `FormatError`."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from enum import IntEnum
from typing import TypeVar

from vkdelegate.errors import FormatError, plain
from vkdelegate.format import blob_layout as layout
from vkdelegate.format import flatbuffer
from vkdelegate.format.blob_checks import MAX_NESTING, WHAT, check_counts, check_graph, damaged
from vkdelegate.format.blob_layout import GraphField, Kind, NodeField, SymbolField, ValueField
from vkdelegate.format.dtypes import DType
from vkdelegate.format.flatbuffer import Table
from vkdelegate.format.graph import Argument, Extent, Graph, Node, Ref, Role, Symbol, Value

Member = TypeVar("Member", bound=IntEnum)

_UPGRADE = "Upgrade it with `pip install --upgrade vkdelegate`."


def read_graph(data: memoryview | bytes) -> Graph:
    """The graph in a blob. Its structure is checked here, and its shapes when it is lowered."""
    body = checked_body(memoryview(data), layout.MAGIC, layout.VERSION, WHAT)
    root = flatbuffer.root(body, layout.IDENTIFIER, WHAT)
    check_counts(*map(root.length, (GraphField.NODES, GraphField.VALUES, GraphField.SYMBOLS)))
    graph = Graph(
        values=[_value(table) for table in root.tables(GraphField.VALUES)],
        nodes=[_node(table) for table in root.tables(GraphField.NODES)],
        inputs=list(root.scalars(GraphField.INPUTS, "I")),
        outputs=list(root.scalars(GraphField.OUTPUTS, "I")),
        updates=root.structs(GraphField.UPDATES, layout.UPDATE_LAYOUT),
        symbols=[_symbol(table) for table in root.tables(GraphField.SYMBOLS)],
    )
    check_graph(graph)
    return graph


def checked_body(data: memoryview, magic: bytes, newest: int, what: str) -> memoryview:
    """The flatbuffer that follows a header. `what` names it in messages."""
    if len(data) < layout.HEADER.size:
        raise damaged(f"it holds only {len(data)} bytes", what)
    found, version, size, checksum = layout.HEADER.unpack_from(data)
    if found != magic or version == 0:
        raise damaged("it does not start with a vkdelegate header", what)
    if version > newest:
        raise FormatError(
            f"{what} has format version {version}, and this release of vkdelegate reads up to "
            f"version {newest}. {_UPGRADE}"
        )
    body = data[layout.HEADER.size : layout.HEADER.size + size]
    if len(body) != size:
        raise damaged(f"it is cut short, at {len(body)} of {size} bytes", what)
    if zlib.crc32(body) != checksum:
        raise damaged("its checksum does not match", what)
    return body


def _member(enum: type[Member], number: int) -> Member:
    try:
        return enum(number)
    except ValueError:
        raise FormatError(
            f"{WHAT} uses {enum.__name__} {number}, which this release of vkdelegate does not "
            f"know. {_UPGRADE}"
        ) from None


def _symbol(table: Table) -> Symbol:
    return Symbol(
        plain(table.string(SymbolField.NAME)),
        table.scalar(SymbolField.LOWER, "q"),
        table.scalar(SymbolField.UPPER, "q"),
    )


def _value(table: Table) -> Value:
    stored = table.scalar(ValueField.STORED, "B", None)
    return Value(
        name=plain(table.string(ValueField.NAME)),
        dtype=_member(DType, table.scalar(ValueField.DTYPE, "B")),
        shape=tuple(
            offset if symbol == layout.NO_SYMBOL else Extent(symbol, scale, offset)
            for symbol, scale, offset in table.structs(ValueField.SHAPE, layout.SIZE_LAYOUT)
        ),
        role=_member(Role, table.scalar(ValueField.ROLE, "B")),
        data_key=table.string(ValueField.DATA_KEY),
        stored=None if stored is None else _member(DType, stored),
    )


def _node(table: Table) -> Node:
    entries = iter(table.structs(NodeField.ARGS, layout.ARGUMENT_LAYOUT))
    texts = table.strings(NodeField.TEXTS)
    return Node(
        op=plain(table.string(NodeField.OP)),
        args=tuple(_argument(entry, entries, texts, depth=0) for entry in entries),
        outputs=table.scalars(NodeField.OUTPUTS, "I"),
        layer=plain(table.string(NodeField.LAYER)),
        source=plain(table.string(NodeField.SOURCE)),
        half=table.scalar(NodeField.HALF, "?", False),
        fast=table.scalar(NodeField.FAST, "?", False),
    )


def _argument(
    entry: tuple[int, ...] | None, rest: Iterator[tuple[int, ...]], texts: list[str], depth: int
) -> Argument:
    if entry is None:
        raise damaged("a list of arguments ends early")
    value, kind = entry[0], _member(Kind, entry[1])
    match kind:
        case Kind.NONE:
            return None
        case Kind.BOOL if value in (0, 1):
            return bool(value)
        case Kind.INT:
            return value
        case Kind.FLOAT:
            return layout.bits_to_float(value)
        case Kind.TEXT if 0 <= value < len(texts):
            return texts[value]
        case Kind.DTYPE:
            return _member(DType, value)
        case Kind.REF:
            return Ref(value)
        case Kind.LIST if depth >= MAX_NESTING:
            raise damaged(f"its lists nest more than {MAX_NESTING} deep")
        case Kind.LIST if value >= 0:
            return tuple(_argument(next(rest, None), rest, texts, depth + 1) for _ in range(value))
    raise damaged(f"{value} is not a valid {kind.name} argument")
