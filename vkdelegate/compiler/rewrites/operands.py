"""Lets products and lookups read what their operands were made from. See ops/fused_operands.py."""

from __future__ import annotations

from dataclasses import replace

from vkdelegate.compiler.rewrites.matching import Matcher
from vkdelegate.format.graph import Argument, Node, Ref
from vkdelegate.ops.fused_operands import READERS, SOURCES


def fuse_operands(matcher: Matcher, node: Node) -> list[Node] | None:
    if node.op not in READERS:
        return None
    sources: list[Argument] = []
    for operand in dict.fromkeys(matcher.viewed(Ref(index)) for index in node.inputs()):
        match matcher.call(operand):
            case "aten._to_copy", (Ref() as x, *_) if not matcher.is_constant(matcher.viewed(x)):
                pass
            case op, arguments if op in SOURCES:
                sources.append((op, operand, arguments))
    arguments = node.op, node.args, tuple(sources)
    return [replace(node, op="fused.from_sources", args=arguments)] if sources else None
