"""MXFP4 in PyTorch. The operators' bodies define them, and run on the CPU."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from vkdelegate.errors import InputError
from vkdelegate.kernels.mxfp4 import BIAS, BLOCK, NOT_A_NUMBER

_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_VALUES = (*_SIZES, *(-size for size in _SIZES))
_SCALES = (*(2.0 ** (code - BIAS) for code in range(NOT_A_NUMBER)), math.nan)
_ELEMENTS_AT_A_TIME = 1 << 22


def quantize_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds floats of the shape [..., K] to MXFP4, as the OCP microscaling standard describes.

    Returns uint8 codes [..., K/2], two E2M1 numbers a byte with the first in the low half, and
    uint8 E8M0 scales [..., K/32]. A block with an infinity or a NaN becomes all NaN.
    """
    if not (_is_rows(x) and x.shape[-1] % BLOCK == 0):
        raise InputError(f"quantize_mxfp4 takes rows of floats, a multiple of {BLOCK} long.")
    return _quantize(x.detach())  # type: ignore[no-any-return]


def mxfp4_matmul(x: Tensor | tuple[Tensor, Tensor], weight: tuple[Tensor, Tensor]) -> Tensor:
    """`x @ weight.T`, summed in float32 and returned as float16.

    Args:
        x: Floats of the shape [..., K], or their codes and scales.
        weight: The codes and scales of an N by K matrix, as `quantize_mxfp4` returns them.
    """
    is_plain = _is_rows(x)
    depth = x.shape[-1] if isinstance(x, Tensor) and is_plain else _depth(x, "x")
    if _depth(weight, "weight") != depth or weight[0].dim() != 2:
        raise InputError(f"The weight must be a matrix whose rows are {depth} long, as x's are.")
    return _matmul(*((x, None) if is_plain else x), *weight)  # type: ignore[no-any-return]


def _is_rows(x: Any) -> bool:
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    return is_dense and x.is_floating_point() and x.dim() > 0


def _depth(pair: Any, name: str) -> Any:
    match pair:
        case (Tensor(dtype=torch.uint8) as codes, Tensor(dtype=torch.uint8) as scales):
            if scales.dim() and codes.shape == (*scales.shape[:-1], scales.shape[-1] * BLOCK // 2):
                return 2 * codes.shape[-1]
    raise InputError(
        f"{name} must be uint8 codes of the shape [..., K/2] and uint8 scales of [..., K/{BLOCK}]."
    )


def encode(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().contiguous().unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))
    exponents = blocks.abs().amax(-1, keepdim=True).view(torch.int32) >> 23 & 0xFF
    scales = torch.where(exponents < NOT_A_NUMBER, (exponents - 2).clamp(min=0), NOT_A_NUMBER)
    size = blocks.abs() * torch.tensor(_SCALES, dtype=torch.float64).reciprocal().float()[scales]
    coarse = torch.where(size < 4, size.round() + 2, ((size / 2).round() + 4).clamp(max=7))
    levels = torch.where(size < 2, (size * 2).round(), coarse) + 8 * blocks.signbit()
    codes = levels.nan_to_num(0).to(torch.uint8).flatten(-2)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales.squeeze(-1).to(torch.uint8)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """In float64, which holds every value."""
    nibbles = torch.stack([codes & 15, codes >> 4], -1).view(*scales.shape, BLOCK)
    values = torch.tensor(_VALUES, dtype=torch.float64)[nibbles.int()]
    return (values * torch.tensor(_SCALES, dtype=torch.float64)[scales.int()][..., None]).flatten(
        -2
    )


_quantize = torch.library.custom_op("vkdelegate::quantize_mxfp4", encode, mutates_args=())


@_quantize.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    *outer, depth = x.shape
    codes = x.new_empty((*outer, depth // 2), dtype=torch.uint8)
    return codes, codes.new_empty((*outer, depth // BLOCK))


@torch.library.custom_op("vkdelegate::dequantize_mxfp4", mutates_args=())
def dequantize_mxfp4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return decode(codes, scales).to(dtype)


@dequantize_mxfp4.register_fake
def _(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], 2 * codes.shape[-1]), dtype=dtype)


@torch.library.custom_op("vkdelegate::mxfp4_matmul", mutates_args=())
def _matmul(x: Tensor, x_scales: Tensor | None, codes: Tensor, scales: Tensor) -> Tensor:
    rows = x.double() if x_scales is None else decode(x, x_scales)
    count = max(_ELEMENTS_AT_A_TIME // max(rows.shape[-1], 1), 1)
    parts = zip(codes.split(count), scales.split(count))
    return torch.cat([(rows @ decode(*part).T).half() for part in parts], -1)


@_matmul.register_fake
def _(x: Tensor, x_scales: Tensor | None, codes: Tensor, scales: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]), dtype=torch.float16)
