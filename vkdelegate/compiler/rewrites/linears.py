"""Merges linear layers that read the same input, such as Q, K and V, into one product."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from vkdelegate.compiler.rewrites.matching import Matcher
from vkdelegate.format.graph import Node, Ref
from vkdelegate.format.packings import BY_OPERATOR
from vkdelegate.ir.tensor import Storage

# These have parameters for each row, which can be stacked as the rows are.
_DEQUANTIZERS = (
    "torchao.dequantize_affine",
    "quantized_decomposed.dequantize_per_channel",
    *BY_OPERATOR,
)


class _Layer(NamedTuple):
    node: Node
    kind: Hashable  # equal for layers that can be stacked
    weight_bytes: int
    dequantizer: Node | None


def merge_linears(most_bytes: int, matcher: Matcher, node: Node) -> list[Node] | None:
    """The merged weights take at most `most_bytes`."""
    if (first := as_layer(matcher, node)) is None:
        return None
    x: Any = node.args[0]
    layers = []
    for reader in matcher.readers(x):
        layer = as_layer(matcher, reader)
        if layer and layer.kind == first.kind and layer.weight_bytes <= most_bytes:
            layers.append(layer)
            most_bytes -= layer.weight_bytes
    if len(layers) < 2 or layers[0].node is not node:
        return None
    # Dequantizers read only constants, so they may move ahead of the merged product.
    dequantizers = [layer.dequantizer for layer in layers if layer.dequantizer]
    return [*dequantizers, _merge([layer.node for layer in layers])]


def as_layer(matcher: Matcher, node: Node) -> _Layer | None:
    match node.op, node.args, node.outputs:
        case "aten.linear", (Ref() as x, Ref() as weight, Ref() | None as bias), (_,):
            dequantizer = matcher.producer(weight)
        case _:
            return None
    held = [weight] if dequantizer is None else [Ref(index) for index in dequantizer.inputs()]
    is_stackable = dequantizer is None or dequantizer.op in _DEQUANTIZERS
    if not (is_stackable and held and all(map(matcher.is_constant, held))):
        return None
    matrix = matcher.value(held[0])
    shape: Any = matrix.shape
    # Each part of the result must stay aligned for vector loads.
    if len(shape) != 2 or not prod(shape) or shape[0] % 8:
        return None
    if bias and not (matcher.is_constant(bias) and matcher.value(bias).shape == shape[:1]):
        return None
    widths = [matcher.value(each).shape[1:] for each in held]
    kind = x, node.half, dequantizer and dequantizer.op, matrix.stored_type, *widths
    return _Layer(node, kind, Storage(matrix.stored_type, prod(shape)).byte_size, dequantizer)


def _merge(parts: Sequence[Node]) -> Node:
    first, *others = (part.layer for part in parts)
    siblings = first[: first.rfind(".") + 1]
    return replace(
        parts[0],
        op="fused.linears",
        args=(parts[0].args[0], *(tuple(part.args[at] for part in parts) for at in (1, 2))),
        outputs=tuple(part.outputs[0] for part in parts),
        layer="+".join([first, *(other.removeprefix(siblings) for other in others)]).strip("+"),
    )
