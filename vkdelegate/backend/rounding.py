"""Rounds rows of float32 weights to integer codes and their scales. See format/packings.py."""

from __future__ import annotations

import torch
from torch import Tensor

from vkdelegate.format.packings import GROUP

# How far beyond the lowest code a group's largest weight may land.
_OVERSHOOTS = (-0.8, -0.4, 0.0, 0.4, 0.8)
_HALF_GROUP = GROUP // 2  # the fifth bits that an int16 holds


def to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True) / 127
    return _codes(rows, scales, 128), scales


def to_int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = _searched(rows, 8)
    return codes.flatten(1), scales.squeeze(2)


def to_int5(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The codes are the upper four bits. The scales are [rows, groups * 3], as `from_int5` says."""
    codes, scales = _searched(rows, 16)
    bits = (codes & 1).unflatten(2, (2, _HALF_GROUP)).short() << _places(rows)
    records = [bits.sum(3).short(), (2 * scales).bfloat16().view(torch.int16)]
    return (codes >> 1).flatten(1), torch.cat(records, 2).flatten(1)


@torch.library.custom_op("vkdelegate::dequantize_int5", mutates_args=())
def from_int5(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A group has three int16: a bit for each code, which adds a half to it, and a bfloat16."""
    bits, scale = scales.unflatten(1, (-1, 3)).split(2, 2)
    halves = (bits[..., None] >> _places(codes) & 1).flatten(2) / 2
    values: Tensor = (codes.view_as(halves) + halves) * scale.contiguous().view(torch.bfloat16)
    return values.flatten(1).to(dtype)


@from_int5.register_fake
def _(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(codes.shape, dtype=dtype)


def _places(beside: Tensor) -> Tensor:
    return torch.arange(_HALF_GROUP, dtype=torch.int16, device=beside.device)


def _searched(rows: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Codes from -limit to limit - 1, by groups, and scales that bfloat16 holds.

    A group's largest weight goes to the negative end, whatever its sign, so that no code is unused.
    Each try rounds the group, and fits a scale to those codes by least squares. An error counts by
    the size of its weight, since large weights matter most to a model.
    """
    groups = rows.unflatten(1, (-1, GROUP))
    peaks = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    units = groups / torch.where(peaks == 0, 1, peaks)
    importance = units.abs()
    weighted = importance * units
    best_fit, best_scales = torch.zeros_like(peaks), torch.zeros_like(peaks)
    for overshoot in _OVERSHOOTS:
        codes = (units * -(limit + overshoot)).round_().clamp_(-limit, limit - 1)
        overlap = (weighted * codes).sum(2, keepdim=True)
        scales = overlap / codes.square_().mul_(importance).sum(2, keepdim=True)
        is_better = overlap * scales > best_fit  # never in a group of zeros
        best_fit = torch.where(is_better, overlap * scales, best_fit)
        best_scales = torch.where(is_better, scales, best_scales)
    scales = (best_scales * peaks).bfloat16().float()
    return _codes(groups, scales, limit), scales


def _codes(values: Tensor, scales: Tensor, limit: int) -> Tensor:
    steps = values / torch.where(scales == 0, 1, scales)
    return steps.round_().clamp_(-limit, limit - 1).to(torch.int8)
