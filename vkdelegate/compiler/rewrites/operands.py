"""Lets products and lookups read what their operands were made from. See ops/fused_operands.py."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vkdelegate.compiler.rewrites.matching import Matcher
from vkdelegate.format.graph import Argument, Node, Ref
from vkdelegate.ops.fused_operands import READERS, SOURCES


def fuse_operands(matcher: Matcher, node: Node) -> list[Node] | None:
    if node.op not in READERS:
        return None
    find = _query_layer if node.op == "vkdelegate.cross_attend" else _sources
    sources = tuple(find(matcher, node))
    arguments = node.op, node.args, sources
    return [replace(node, op="fused.from_sources", args=arguments)] if sources else None


def _sources(matcher: Matcher, node: Node) -> Iterator[Argument]:
    for operand in dict.fromkeys(matcher.viewed(Ref(index)) for index in node.inputs()):
        match matcher.call(operand):
            case "aten._to_copy", (Ref() as x, *_) if not matcher.is_constant(matcher.viewed(x)):
                pass
            case op, arguments if op in SOURCES:
                yield op, operand, arguments


def _query_layer(matcher: Matcher, node: Node) -> Sequence[Argument]:
    """The linear layer with any scaling after it, and that layer's own sources."""
    query = matcher.viewed(Ref(next(iter(node.inputs()))))
    match matcher.call(query):
        case "aten.mul.Tensor", (Ref() as x, float() as factor) if 0 < factor <= 1:
            call = matcher.call(x)
        case call:
            factor = 1.0
    match call:
        case "aten.linear", (x, weight, bias):
            return [("aten.linear", query, (x, weight, bias, factor))]
        case "fused.from_sources", ("aten.linear", (x, weight, bias), sources):
            return [("aten.linear", query, (x, weight, bias, factor)), *sources]
    return ()
