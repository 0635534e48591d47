"""Merges linear layers that read the same input, such as Q, K and V, into one product."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from vkdelegate.format.graph import Node, Ref
from vkdelegate.ir.features import Features
from vkdelegate.ir.tensor import Place, Tensor

# These have parameters for each row, which can be stacked as the rows are.
_DEQUANTIZERS = (
    "torchao.dequantize_affine",
    "quantized_decomposed.dequantize_per_channel",
    "vkdelegate.dequantize_mxfp4",
)


class _Weight(NamedTuple):
    matrix: Tensor  # its values, or its codes
    form: Hashable = None
    dequantizer: int | None = None  # that node's position


def merge_projections(
    nodes: list[Node], resident: dict[int, Tensor], features: Features
) -> list[Node]:
    constants = {Ref(i): t for i, t in resident.items() if t.storage.place is Place.WEIGHT}
    weights = {ref: _Weight(tensor) for ref, tensor in constants.items()}
    groups: dict[Hashable, list[tuple[Node, int, _Weight]]] = defaultdict(list)
    for position, node in enumerate(nodes):
        if len(node.outputs) != 1:
            continue
        match node.op, node.args:
            case op, (Ref() as codes, *_) if op in _DEQUANTIZERS:
                if all(Ref(index) in constants for index in node.inputs()):
                    form = op, *(constants[Ref(index)].shape[1:] for index in node.inputs())
                    weights[Ref(node.outputs[0])] = _Weight(constants[codes], form, position)
            case "aten.linear", (x, Ref() as used, Ref() | None as bias) if used in weights:
                matrix, kind, _ = weights[used]
                # Each part of the result must stay aligned for vector loads.
                if matrix.rank != 2 or not matrix.numel or matrix.shape[0] % 8:
                    continue
                if bias and (bias not in constants or constants[bias].shape != matrix.shape[:1]):
                    continue
                group = groups[x, node.half, kind, matrix.storage.dtype, matrix.shape[1]]
                size = sum(weight.matrix.storage.byte_size for _, _, weight in group)
                if size + matrix.storage.byte_size <= features.max_binding_bytes:
                    group.append((node, position, weights[used]))

    # Dequantizers read only constants, so they may go first, ahead of the merged products.
    first: dict[int, Node] = {}
    merged: dict[int, Node | None] = {}
    for group in filter(lambda group: len(group) > 1, groups.values()):
        parts, positions, used_weights = zip(*group)
        first |= {at: nodes[at] for _, _, at in used_weights if at is not None}
        merged |= dict.fromkeys(positions)
        merged[positions[0]] = _merge(parts)
    merged |= dict.fromkeys(first)
    rest = [kept for position, node in enumerate(nodes) if (kept := merged.get(position, node))]
    return [*first.values(), *rest]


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
