"""Writes results to where the caller gets them."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

from vkdelegate.format.target import Features
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, call, clamp
from vkdelegate.ir.tensor import Place, Tensor
from vkdelegate.ir.unread import Padded, Size, Unread, cut, operand
from vkdelegate.kernels.pointwise import copy_words

Lowered: TypeAlias = "Tensor | Padded | Unread | int | float | bool"


def is_far(place: Place, features: Features) -> bool:
    """Whether shaders reach it across a bus."""
    return place is Place.HOST and not features.unified_memory


class Delivery:
    """Numbers always go to the host. So do the true sizes of a padded tensor."""

    def __init__(self, builder: Builder, place: Place) -> None:
        self._builder, self._place = builder, place
        self._numbers: dict[Tensor, Tensor] = {}

    def __call__(self, value: Lowered) -> Lowered:
        if isinstance(value, Unread):
            return self._number(value)
        if isinstance(value, Padded):
            value = Padded.of(value)
            sizes = [self._size(size) for size in value.sizes]
            return cut(self._tensor(_packed(self._builder, value), self._place), sizes)
        return self._tensor(value, self._place) if isinstance(value, Tensor) else value

    def _size(self, size: Size) -> Size:
        return self._number(size) if isinstance(size, Unread) else size

    def _number(self, number: Unread) -> Unread:
        if number.tensor not in self._numbers:
            self._numbers[number.tensor] = self._tensor(number.tensor, Place.HOST)
        return replace(number, tensor=self._numbers[number.tensor])

    def _tensor(self, value: Tensor, place: Place) -> Tensor:
        builder = self._builder
        output = Tensor.allocate(value.dtype, value.shape, place)
        if is_far(place, builder.features) and value.dtype.bits < 32:
            # Narrow elements may be stored with atomics, which do not always work across a bus.
            dense = builder.compute(value, value.dtype, order=range(value.rank))
            copy_words(builder, dense, output)
        else:
            builder.write(output, value)
        return output


def _packed(builder: Builder, x: Padded) -> Tensor:
    """A tensor that starts with the true elements, in row-major order."""
    tensor = x.tensor
    if not tensor.numel or all(length == 1 for length in tensor.shape[: max(x.dims, default=0)]):
        return tensor
    if tensor.dtype.is_composite:
        lanes = Padded(tensor.lanes, (*x.sizes, 2) if tensor.dtype.is_complex else x.sizes)
        return Tensor.from_lanes(_packed(builder, lanes), tensor.dtype)
    left: Expr = Position(tensor.numel)
    at = []
    for length, size in zip(tensor.shape[:0:-1], x.sizes[:0:-1], strict=True):
        divisor = clamp(size.tensor, 1, length) if isinstance(size, Unread) else operand(size)
        at.append(left % divisor)
        left = left // divisor
    at.append(call("minimum", left, tensor.shape[0] - 1))
    flat = builder.compute(builder.take(tensor, at[::-1]), tensor.dtype)
    return builder.reshape(flat, tensor.shape)
