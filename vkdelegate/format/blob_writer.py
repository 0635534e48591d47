"""Writes a plain graph as a blob."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

from vkdelegate.format import blob_layout as layout
from vkdelegate.format.blob_layout import GraphField, Kind, NodeField, SymbolField, ValueField
from vkdelegate.format.dtypes import DType
from vkdelegate.format.flatbuffer_writer import FlatbufferWriter, Scalar
from vkdelegate.format.graph import Argument, Extent, Graph, Node, Ref, Symbol, Value


def write_graph(graph: Graph) -> bytes:
    """The header and the flatbuffer. The same graph always gives the same bytes."""
    out = FlatbufferWriter()
    fields = {
        GraphField.VALUES: out.offsets([_value(out, item) for item in graph.values]),
        GraphField.NODES: out.offsets([_node(out, item) for item in graph.nodes]),
        GraphField.INPUTS: out.scalars("I", graph.inputs),
        GraphField.OUTPUTS: out.scalars("I", graph.outputs),
        GraphField.UPDATES: out.structs(layout.UPDATE_LAYOUT, graph.updates),
        GraphField.SYMBOLS: out.offsets([_symbol(out, item) for item in graph.symbols]),
    }
    body = out.finish(out.table(fields), layout.IDENTIFIER)
    return layout.HEADER.pack(layout.MAGIC, layout.VERSION, len(body), zlib.crc32(body)) + body


def _symbol(out: FlatbufferWriter, symbol: Symbol) -> int:
    return out.table(
        {
            SymbolField.NAME: out.string(symbol.name),
            SymbolField.LOWER: Scalar("q", symbol.lower),
            SymbolField.UPPER: Scalar("q", symbol.upper),
        }
    )


def _value(out: FlatbufferWriter, value: Value) -> int:
    sizes = [
        (size.symbol, size.scale, size.offset)
        if isinstance(size, Extent)
        else (layout.NO_SYMBOL, 0, size)
        for size in value.shape
    ]
    return out.table(
        {
            ValueField.NAME: out.string(value.name),
            ValueField.SHAPE: out.structs(layout.SIZE_LAYOUT, sizes),
            ValueField.DATA_KEY: out.string(value.data_key),
            ValueField.DTYPE: Scalar("B", value.dtype),
            ValueField.ROLE: Scalar("B", value.role),
            ValueField.STORED: Scalar("B", value.stored, default=None),
        }
    )


def _node(out: FlatbufferWriter, node: Node) -> int:
    texts: list[str] = []
    arguments = [entry for argument in node.args for entry in _flatten(argument, texts)]
    return out.table(
        {
            NodeField.OP: out.string(node.op),
            NodeField.ARGS: out.structs(layout.ARGUMENT_LAYOUT, arguments),
            NodeField.TEXTS: out.offsets([out.string(text) for text in texts]),
            NodeField.OUTPUTS: out.scalars("I", node.outputs),
            NodeField.LAYER: out.string(node.layer),
            NodeField.SOURCE: out.string(node.source),
            NodeField.HALF: Scalar("?", node.half),
            NodeField.FAST: Scalar("?", node.fast),
        }
    )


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
