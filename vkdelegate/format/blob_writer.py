"""Writes a plain graph as a blob."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator, Sequence

import flatbuffers

from vkdelegate.format import blob_layout as layout
from vkdelegate.format.blob_layout import GraphField, Kind, NodeField, SymbolField, ValueField
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Extent, Graph, Node, Ref, Symbol, Value


def write_graph(graph: Graph) -> bytes:
    """The header and the flatbuffer. The same graph always gives the same bytes."""
    body = _Writer().finish(graph)
    return layout.HEADER.pack(layout.MAGIC, layout.VERSION, len(body), zlib.crc32(body)) + body


class _Writer:
    """Each method returns the offset of what it wrote."""

    def __init__(self) -> None:
        self._builder = flatbuffers.Builder(1024)

    def finish(self, graph: Graph) -> bytes:
        self._start_table(
            len(GraphField),
            {
                GraphField.VALUES: self._offsets([self._value(item) for item in graph.values]),
                GraphField.NODES: self._offsets([self._node(item) for item in graph.nodes]),
                GraphField.INPUTS: self._indices(graph.inputs),
                GraphField.OUTPUTS: self._indices(graph.outputs),
                GraphField.UPDATES: self._structs(layout.UPDATE_LAYOUT, graph.updates),
                GraphField.SYMBOLS: self._offsets([self._symbol(item) for item in graph.symbols]),
            },
        )
        self._builder.Finish(self._builder.EndObject(), layout.IDENTIFIER)
        return bytes(self._builder.Output())

    def _symbol(self, symbol: Symbol) -> int:
        self._start_table(len(SymbolField), {SymbolField.NAME: self._text(symbol.name)})
        self._builder.PrependInt64Slot(SymbolField.LOWER, symbol.lower, 0)
        self._builder.PrependInt64Slot(SymbolField.UPPER, symbol.upper, 0)
        return int(self._builder.EndObject())

    def _value(self, value: Value) -> int:
        sizes = [
            (size.symbol, size.scale, size.offset)
            if isinstance(size, Extent)
            else (layout.NO_SYMBOL, 0, size)
            for size in value.shape
        ]
        self._start_table(
            len(ValueField),
            {
                ValueField.NAME: self._text(value.name),
                ValueField.SHAPE: self._structs(layout.SIZE_LAYOUT, sizes),
                ValueField.DATA_KEY: self._text(value.data_key),
            },
        )
        self._builder.PrependUint8Slot(ValueField.DTYPE, value.dtype, 0)
        self._builder.PrependUint8Slot(ValueField.ROLE, value.role, 0)
        if value.stored is not None:
            self._builder.PrependUint8Slot(ValueField.STORED, value.stored, None)
        return int(self._builder.EndObject())

    def _node(self, node: Node) -> int:
        texts: list[str] = []
        arguments = [entry for argument in node.args for entry in _flatten(argument, texts)]
        self._start_table(
            len(NodeField),
            {
                NodeField.OP: self._text(node.op),
                NodeField.ARGS: self._structs(layout.ARGUMENT_LAYOUT, arguments),
                NodeField.TEXTS: self._offsets([self._text(text) for text in texts]),
                NodeField.OUTPUTS: self._indices(node.outputs),
                NodeField.LAYER: self._text(node.layer),
                NodeField.SOURCE: self._text(node.source),
            },
        )
        self._builder.PrependBoolSlot(NodeField.HALF, node.half, False)
        return int(self._builder.EndObject())

    def _start_table(self, field_count: int, children: dict[int, int]) -> None:
        self._builder.StartObject(field_count)
        for slot, offset in children.items():
            self._builder.PrependUOffsetTRelativeSlot(slot, offset, 0)

    def _text(self, text: str) -> int:
        return int(self._builder.CreateSharedString(text))

    def _indices(self, indices: Sequence[int]) -> int:
        return self._structs("I", [(index,) for index in indices])

    def _offsets(self, offsets: Sequence[int]) -> int:
        if not offsets:
            return 0
        self._builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())

    def _structs(self, item_layout: str, items: Sequence[tuple[int, ...]]) -> int:
        if not items:
            return 0
        item = struct.Struct("<" + item_layout)
        alignment = struct.calcsize("<" + item_layout[0])
        self._builder.StartVector(item.size, len(items), alignment)
        # StartVector has made the room. Filling it at once is much faster than field by field.
        end = self._builder.head
        self._builder.head = end - item.size * len(items)
        self._builder.Bytes[self._builder.head : end] = b"".join(item.pack(*i) for i in items)
        return int(self._builder.EndVector())


def _flatten(argument: Argument, texts: list[str]) -> Iterator[tuple[int, Kind]]:
    match argument:
        case None:
            yield 0, Kind.NONE
        case bool():
            yield int(argument), Kind.BOOL
        case DType():
            yield int(argument), Kind.DTYPE
        case int():
            yield argument, Kind.INT
        case float():
            yield layout.float_to_bits(argument), Kind.FLOAT
        case str():
            texts.append(argument)
            yield len(texts) - 1, Kind.TEXT
        case Ref():
            yield argument.index, Kind.REF
        case tuple():
            yield len(argument), Kind.LIST
            for item in argument:
                yield from _flatten(item, texts)
        case _:
            raise TypeError(f"{argument!r} cannot be an operator's argument")
