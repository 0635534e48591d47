"""Decides what may be float16 in a file that was exported with `force_fp16`.

The file asks for it everywhere. Values that would overflow or lose whole units still keep float32,
as in our own exports: those made from integers, and the inside of a norm that is written out.
"""

from __future__ import annotations

from dataclasses import replace

from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Node, Role

_GROWING = {"pow", "exp", "sum", "mean", "rsqrt", "reciprocal", "cumsum", "var", "arange"}
_BOUNDED = {"sin", "cos", "tanh", "sigmoid", "_softmax", "convolution", "attend"}
_PRODUCTS = {"linear", "mm", "addmm"}
_TAKES_INDICES = {"embedding", "index", "index_select", "gather"}
_HALF_MAX = 65504


def with_halves(graph: Graph) -> Graph:
    wide: set[int] = set()
    nodes = []
    for node in graph.nodes:
        is_float32 = graph.values[node.outputs[0]].dtype is DType.FLOAT32
        if is_float32 and _is_wide(graph, node, wide):
            wide.update(node.outputs)
        nodes.append(replace(node, half=is_float32 and node.outputs[0] not in wide))
    return replace(graph, nodes=nodes)


def _is_wide(graph: Graph, node: Node, wide: set[int]) -> bool:
    name = node.op.split(".")[1]
    operands = [graph.values[index] for index in node.inputs()]
    has_weights = any(value.role is Role.CONSTANT for value in operands)
    if name in _BOUNDED or "norm" in name or (name in _PRODUCTS and has_weights):
        return False
    from_integers = name not in _TAKES_INDICES and any(
        value.dtype is DType.INT64 and value.role is not Role.SCALAR for value in operands
    )
    is_huge = "slice" not in name and any(
        isinstance(number, int | float) and _HALF_MAX < abs(number) < float("inf")
        for number in node.args
    )
    return name in _GROWING or from_integers or is_huge or not wide.isdisjoint(node.inputs())
