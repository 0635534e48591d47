"""Merges linear layers that read the same input, such as Q, K and V, into one product."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from vkdelegate.format.graph import Node, Ref
from vkdelegate.ir.features import Features
from vkdelegate.ir.tensor import Place, Tensor


def merge_projections(
    nodes: list[Node], resident: dict[int, Tensor], features: Features
) -> list[Node]:
    def constant(argument: object, rank: int) -> Tensor | None:
        tensor = resident.get(argument.index) if isinstance(argument, Ref) else None
        suits = tensor is not None and tensor.storage.place is Place.WEIGHT and tensor.rank == rank
        return tensor if suits else None

    groups: dict[object, list[int]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for position, node in enumerate(nodes):
        if node.op != "aten.linear" or len(node.args) != 3 or len(node.outputs) != 1:
            continue
        x, weight, bias = node.args[0], constant(node.args[1], 2), constant(node.args[2], 1)
        # Each part of the result must stay aligned for vector loads.
        if weight is None or not weight.numel or weight.shape[0] % 8:
            continue
        if node.args[2] is None or (bias is not None and bias.shape == weight.shape[:1]):
            key = (x, node.half, weight.storage.dtype, weight.shape[1])
            if sizes[key] + weight.storage.byte_size <= features.max_binding_bytes:
                groups[key].append(position)
                sizes[key] += weight.storage.byte_size

    merged: dict[int, Node | None] = {}
    for positions in groups.values():
        if len(positions) > 1:
            merged |= dict.fromkeys(positions)
            merged[positions[0]] = _merge([nodes[position] for position in positions])
    return [kept for position, node in enumerate(nodes) if (kept := merged.get(position, node))]


def _merge(parts: list[Node]) -> Node:
    first, *others = (part.layer for part in parts)
    siblings = first[: first.rfind(".") + 1]
    return replace(
        parts[0],
        op="fused.linears",
        args=(parts[0].args[0], *(tuple(part.args[at] for part in parts) for at in (1, 2))),
        outputs=tuple(part.outputs[0] for part in parts),
        layer="+".join([first, *(other.removeprefix(siblings) for other in others)]).strip("+"),
    )
