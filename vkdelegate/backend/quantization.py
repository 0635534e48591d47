"""Quantizes weights for `quantize=`, and stores codes in as few bits as they need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from vkdelegate.backend import mxfp4
from vkdelegate.backend.calls import Call, dtype_of
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Ref

SCHEMES = ("int8", "int4", "mxfp4")
DEQUANTIZERS = (
    "torchao.dequantize_affine",
    "quantized_decomposed.dequantize_per_channel",
    "quantized_decomposed.dequantize_per_tensor",
)

_GROUP = 32  # the int4 codes that share a scale, and what every row's length is a multiple of
_ELEMENTS_AT_A_TIME = 1 << 20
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

    def only_dequantize(self, node: Node) -> bool:
        uses = self._uses[node]
        return all(call.op in DEQUANTIZERS and name == "input" for _, call, name in uses)

    def by_rows(self, node: Node, is_kept: Callable[[Node], bool]) -> bool | None:
        """Whether a weight is multiplied along its rows or columns. None if it has other uses."""
        found = set(self._directions(node, is_kept))
        return found.pop() if len(found) == 1 else None

    def _directions(self, node: Node, is_kept: Callable[[Node], bool]) -> Iterator[bool | None]:
        for user, call, name in self._uses[node]:
            if call.op == "aten.permute_copy" and call.args["dims"] == (1, 0):
                inner = self.by_rows(user, is_kept)
                yield None if inner is None else not inner
            else:
                yield None if is_kept(user) else _WEIGHT_ARGUMENTS.get((call.op, name))


def quantize(matrix: Tensor, scheme: str) -> Quantized | None:
    """None unless `matrix` is finite floats in rows of whole groups."""
    if not (matrix.is_floating_point() and matrix.numel()) or matrix.shape[1] % _GROUP:
        return None
    parts = matrix.split(max(_ELEMENTS_AT_A_TIME // matrix.shape[1], 1))
    if not all(part.isfinite().all() for part in parts):
        return None
    rounding = {"int8": _to_int8, "int4": _to_int4, "mxfp4": mxfp4.encode}[scheme]
    codes, scales = map(torch.cat, zip(*(rounding(part.float().contiguous()) for part in parts)))
    dtype = dtype_of(matrix.dtype)
    if scheme == "mxfp4":
        op = "vkdelegate.dequantize_mxfp4"
        return Quantized(Stored(codes), Stored(scales), op, lambda *both: (*both, dtype))
    block = (1, matrix.shape[1] // scales.shape[1])
    return Quantized(
        Stored(codes, DType.INT4 if scheme == "int4" else None),
        Stored(scales, DType.BFLOAT16 if scheme == "int4" else None),
        "torchao.dequantize_affine",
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


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True) / 127
    return _codes(rows, scales, 127), scales


def _to_int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    """A group's largest weight becomes -8, whatever its sign, so that no code goes unused."""
    groups = rows.unflatten(1, (-1, _GROUP))
    peaks = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    scales = (peaks / -8).bfloat16().float()
    return _codes(groups, scales, 7).flatten(1), scales.squeeze(2)


def _codes(values: Tensor, scales: Tensor, highest: int) -> Tensor:
    steps = values / torch.where(scales == 0, 1, scales)
    return steps.round_().clamp_(-highest - 1, highest).to(torch.int8)
