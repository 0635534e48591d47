"""Works out first the size of a result that no operand bounds, so that the host can read it."""

from __future__ import annotations

from dataclasses import replace

from vkdelegate.compiler.rewrites.matching import Matcher
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Node, Ref, Role, Value


def count_first(matcher: Matcher, node: Node) -> list[Node] | None:
    op: str
    counted: tuple[Argument, ...]
    kept: tuple[Argument, ...]
    match node.op, node.args:
        case "aten.repeat_interleave.Tensor", (repeats, None):
            counter, counted, op, kept = "fused.repeated_size", (repeats,), node.op, (repeats,)
        case "aten.bincount", (x, weights, least):
            counter, counted, op, kept = (
                "fused.bin_count",
                (x, least),
                "fused.bincount",
                (x, weights),
            )
        case _:
            return None
    tensor, size = (
        matcher.rewritten.add_value(Value("", DType.INT64, role=role))
        for role in (Role.TENSOR, Role.SCALAR)
    )
    return [
        replace(node, op=counter, args=counted, outputs=(tensor,)),
        replace(node, op="aten._local_scalar_dense", args=(Ref(tensor),), outputs=(size,)),
        replace(node, op=op, args=(*kept, Ref(size))),
    ]
