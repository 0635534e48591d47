"""Quantizes weights for `quantize=`, and stores codes in as few bits as they need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from vkdelegate.backend import calls, mxfp4, rounding
from vkdelegate.backend.calls import Call, dtype_of
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Ref
from vkdelegate.format.packings import AFFINE, GROUP, INT4, INT5, INT8, MXFP4, Packing


class Scheme(NamedTuple):
    """The packing of most weights, and of those whose rounding costs a model the most."""

    usual: Packing
    tied: Packing  # an embedding that is also a product's weight
    sensitive: Packing  # it makes attention's operands, or reads a gate's result with its outliers


SCHEMES = {
    "int8": Scheme(INT8, INT8, INT8),
    "int5": Scheme(INT5, INT8, INT8),
    "int4": Scheme(INT4, INT8, INT5),
    "int4-only": Scheme(INT4, INT4, INT4),
    "mxfp4": Scheme(MXFP4, MXFP4, MXFP4),
}
DEQUANTIZERS = (
    AFFINE,
    "quantized_decomposed.dequantize_per_channel",
    "quantized_decomposed.dequantize_per_tensor",
)

_ELEMENTS_AT_A_TIME = 1 << 18
_ATTENTION = ("aten.scaled_dot_product_attention", "vkdelegate.attend")
_ENCODERS = {
    INT8: rounding.to_int8,
    INT5: rounding.to_int5,
    INT4: rounding.to_int4,
    MXFP4: mxfp4.encode,
}
# The argument that is a weight, and whether its rows are what products run along.
_WEIGHT_ARGUMENTS = {
    ("aten.linear", "weight"): True,
    ("aten.embedding", "weight"): True,
    ("vkdelegate.linear_by_expert", "weight"): True,
    ("aten.mm", "mat2"): False,
    ("aten.addmm", "mat2"): False,
    ("aten.matmul", "other"): False,
}


class Stored(NamedTuple):
    tensor: Tensor
    stored: DType | None = None


class Quantized(NamedTuple):
    """A matrix as constants, and the call that makes it of them."""

    codes: Stored
    scales: Stored
    op: str
    arguments: Callable[[Ref, Ref], tuple[Argument, ...]]


class Readers:
    """Which calls read each value, and as which argument."""

    def __init__(self, calls: Mapping[Node, Call]) -> None:
        self._uses: dict[Node, list[tuple[Node, Call, str]]] = defaultdict(list)
        for node, call in calls.items():
            for name, operand in call.operands():
                self._uses[operand].append((node, call, name))
        self._before_attention = _before_attention(calls)

    def only_dequantize(self, node: Node) -> bool:
        uses = self._uses[node]
        return all(call.op in DEQUANTIZERS and name == "input" for _, call, name in uses)

    def by_rows(self, node: Node, is_kept: Callable[[Node], bool]) -> bool | None:
        """Whether a weight is multiplied along its rows or columns. None if it has other uses."""
        found = set(self._directions(node, is_kept))
        return found.pop() if len(found) == 1 else None

    def packing(self, node: Node, scheme: Scheme) -> Packing:
        """For a weight that `by_rows` accepts."""
        layers = dict(self._layers(node))
        if len({call.op == "aten.embedding" for call in layers.values()}) > 1:
            return scheme.tied
        operands = [operand for call in layers.values() for _, operand in call.operands()]
        is_sensitive = self._before_attention & layers.keys() or any(map(_is_gated, operands))
        return scheme.sensitive if is_sensitive else scheme.usual

    def _layers(self, node: Node) -> Iterator[tuple[Node, Call]]:
        for user, call, _ in self._uses[node]:
            yield from self._layers(user) if call.op == "aten.permute_copy" else [(user, call)]

    def _directions(self, node: Node, is_kept: Callable[[Node], bool]) -> Iterator[bool | None]:
        for user, call, name in self._uses[node]:
            if call.op == "aten.permute_copy" and call.args["dims"] == (1, 0):
                inner = self.by_rows(user, is_kept)
                yield None if inner is None else not inner
            else:
                yield None if is_kept(user) else _WEIGHT_ARGUMENTS.get((call.op, name))


def _before_attention(live: Mapping[Node, Call]) -> set[Node]:
    """The calls from which a query, a key or a value comes with no further product."""
    found: set[Node] = set()
    for node, call in reversed(list(live.items())):
        operands = [calls.producer(operand) for _, operand in call.operands()]
        if call.op in _ATTENTION:
            found.update(operands[:3])
        elif node in found and all(call.op != op for op, _ in _WEIGHT_ARGUMENTS):
            found.update(operands)
    return found


def _is_gated(node: Node) -> bool:
    """Whether it is a product of two tensors of rows: neither a gain, nor a factor for each row."""
    while calls.is_view(node) or calls.name_of(node) == "aten._to_copy":
        node = node.all_input_nodes[0]
    if calls.name_of(node) != "aten.mul.Tensor":
        return False
    forms = [(v.dim(), str(v.shape[-1:])) for n in node.all_input_nodes for v in calls.results(n)]
    return len(forms) == 2 and forms[0] == forms[1]


def quantize(matrix: Tensor, packing: Packing) -> Quantized | None:
    """None unless `matrix` is finite floats in rows of whole groups."""
    if not (dtype_of(matrix.dtype).is_float and matrix.numel()) or matrix.shape[1] % GROUP:
        return None
    parts = matrix.split(max(_ELEMENTS_AT_A_TIME // matrix.shape[1], 1))
    if not all(part.isfinite().all() for part in parts):
        return None
    encoded = (_ENCODERS[packing](part.float().contiguous()) for part in parts)
    codes, scales = (
        Stored(tensor, stored if stored in (DType.INT4, DType.BFLOAT16) else None)
        for tensor, stored in zip(map(torch.cat, zip(*encoded)), (packing.codes, packing.scales))
    )
    dtype = dtype_of(matrix.dtype)
    if packing.op != AFFINE:
        return Quantized(codes, scales, packing.op, lambda *both: (*both, dtype))
    block = (1, GROUP if packing.has_groups else matrix.shape[1])
    return Quantized(
        codes,
        scales,
        AFFINE,
        lambda codes, scales: (codes, block, scales, None, DType.INT8, None, None, dtype),
    )


def fits_int4(tensor: Tensor) -> bool:
    if tensor.dtype is not torch.int8 or not tensor.numel():
        return False
    lowest, highest = torch.aminmax(tensor)
    return bool(lowest >= -8 and highest <= 7)


def narrowed(tensor: Tensor, stored: DType | None) -> Tensor:
    """`tensor` as it is stored. Two int4 codes make a byte, the first in its low half."""
    if stored is not DType.INT4:
        return tensor if stored is None else tensor.to(getattr(torch, str(stored)))
    codes = torch.nn.functional.pad(tensor.flatten(), (0, tensor.numel() % 2)).view(torch.uint8)
    return codes[::2] & 15 | codes[1::2] << 4
