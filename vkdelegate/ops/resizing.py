"""Resizes images of one to three dimensions.

Scales are divided out on the host, in float32 as PyTorch does, because a GPU's division is inexact
and one wrong bit would pick another pixel.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import ceil
from operator import add
from typing import Any, NamedTuple, TypeAlias

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, as_float, call, clamp, positions, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels import rows
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.layouts import compute_like, order_like, regrouped
from vkdelegate.ops.table import operator

Taps: TypeAlias = list[tuple[Expr, Expr]]  # along one axis, each source position and its weight

# Up to this height plus width, PyTorch ignores the scale of a side that stays the same or doubles.
_SMALL_IMAGE = 128


class _Axis(NamedTuple):
    dim: int
    length: int  # of the source
    size: int  # of the result
    scale: float  # source pixels per result pixel
    align_corners: bool

    def coordinate(self, rank: int) -> Expr:
        """Where the centre of each result pixel lies in the source."""
        at = as_float(Position(self.size, self.dim, rank))
        return at * self.scale if self.align_corners else (at + 0.5) * self.scale - 0.5


_Method: TypeAlias = Callable[[Builder, Tensor, list[_Axis]], Tensor]


def _float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def _axes(
    x: Tensor, sizes: Sequence[int], factors: Sequence[float | None], align_corners: bool
) -> list[_Axis]:
    require(len(sizes) == len(factors) == x.rank - 2, "it needs a size for each image dimension")
    require(min((*sizes, *x.shape[2:])) > 0, "images must not be empty")
    axes = []
    for dim, (length, size, factor) in enumerate(zip(x.shape[2:], sizes, factors, strict=True), 2):
        if align_corners:
            scale = (length - 1) / (size - 1) if size > 1 else 0.0
        else:
            scale = 1 / factor if factor and factor > 0 else length / size
        axes.append(_Axis(dim, length, size, _float32(scale), align_corners))
    return axes


def _shape(x: Tensor, axes: Sequence[_Axis]) -> tuple[int, ...]:
    sizes = {axis.dim: axis.size for axis in axes}
    return tuple(sizes.get(dim, size) for dim, size in enumerate(x.shape))


def _nearest(builder: Builder, x: Tensor, axes: list[_Axis], centre: float = 0.0) -> Tensor:
    shape = _shape(x, axes)
    if len(axes) == 2 and not centre and sum(shape[2:]) <= _SMALL_IMAGE:
        axes = [
            axis._replace(scale=axis.length / axis.size)
            if axis.size in (axis.length, 2 * axis.length)
            else axis
            for axis in axes
        ]
    if all(
        axis.size == axis.length / axis.scale and 1 / axis.scale in (1, 2, 4, 8) for axis in axes
    ):
        # Pixels simply repeat, and a view of that fuses with its neighbours.
        repeated = x
        for axis in reversed(axes):
            repeated = repeated.unsqueeze(axis.dim + 1)
        pairs = [size for axis in axes for size in (axis.length, axis.size // axis.length)]
        return regrouped(builder, repeated.expand((*x.shape[:2], *pairs)), shape, order_like(x))
    where_from = positions(shape)
    for axis in axes:
        source = call("to_long", (where_from[axis.dim] + centre) * axis.scale)
        where_from[axis.dim] = call("minimum", source, axis.length - 1)
    return compute_like(builder, builder.take(x, where_from), x, shape)


def _split(coordinate: Expr, length: int) -> tuple[Expr, Expr]:
    """The pixel at or before a coordinate, and the fraction beyond it."""
    before = call("minimum", call("floor", coordinate), float(length - 1))
    return call("to_long", before), call("minimum", coordinate - before, 1.0)


def interpolate(read: Callable[[list[Expr]], Expr], axes: Sequence[Taps]) -> Expr:
    """The weighted sum of `read` at every combination of taps."""

    def blend(chosen: list[Expr]) -> Expr:
        if len(chosen) == len(axes):
            return read(chosen)
        terms = [blend([*chosen, at]) * weight for at, weight in axes[len(chosen)]]
        return reduce(add, terms)

    return blend([])


def _linear(builder: Builder, x: Tensor, axes: list[_Axis]) -> Tensor:
    require(x.is_float, "it interpolates floats only")
    shape, taps = _shape(x, axes), []
    at = positions(shape)
    for axis in axes:
        # PyTorch ignores the scale of a dimension that keeps its size.
        coordinate = as_float(at[axis.dim]) if axis.size == axis.length else axis.coordinate(x.rank)
        before, fraction = _split(call("maximum", coordinate, 0.0), axis.length)
        after = call("minimum", before + 1, axis.length - 1)
        taps.append([(before, 1.0 - fraction), (after, fraction)])
    value = interpolate(lambda pixel: builder.take(x, [*at[:2], *pixel]), taps)
    return compute_like(builder, value, x, shape)


def cubic_weight(distance: Expr, sharpness: float = -0.75) -> Expr:
    """Keys' convolution kernel, for distances from 0 to 2."""
    a, d = sharpness, distance
    near = (d * (a + 2) - (a + 3)) * d * d + 1.0
    far = ((d * a - 5 * a) * d + 8 * a) * d - 4 * a
    return where(d < 1.0, near, far)


def _cubic(builder: Builder, x: Tensor, axes: list[_Axis]) -> Tensor:
    require(x.is_float, "it interpolates floats only")
    result = x
    for axis in reversed(axes):
        shape = _shape(result, [axis])
        before, fraction = _split(axis.coordinate(x.rank), axis.length)
        where_from, terms = positions(shape), []
        for tap in (-1, 0, 1, 2):
            where_from[axis.dim] = clamp(before + tap, 0, axis.length - 1)
            weight = cubic_weight(call("abs", fraction - float(tap)))
            terms.append(builder.take(result, where_from) * weight)
        result = builder.compute(reduce(add, terms), DType.FLOAT32, shape, order_like(x))
    return as_tensor(builder, result, x.dtype)


def _antialiased(builder: Builder, x: Tensor, axes: list[_Axis], radius: int) -> Tensor:
    """Stretches a triangle (radius 1) or a cubic (radius 2) over all that each pixel covers."""
    require(x.is_float, "it interpolates floats only")
    result, rank = x, x.rank + 1
    for axis in reversed([axis for axis in axes if axis.size != axis.length]):
        stretch = max(axis.scale, 1.0)
        support = radius * stretch
        centre = (Position(axis.size, axis.dim, rank) + 0.5) * axis.scale
        first = call("maximum", call("to_long", centre - support + 0.5), 0)
        source = first + Position(2 * ceil(support) + 1, x.rank, rank)
        distance = call("abs", (source - centre + 0.5) * (1 / stretch))
        inside = (distance < float(radius)) & (source < axis.length)
        shaped = cubic_weight(distance, -0.5) if radius == 2 else 1.0 - distance
        weights = builder.compute(where(inside, shaped, 0.0), DType.FLOAT32)
        where_from = positions((*_shape(result, [axis]), 1))[:-1]
        where_from[axis.dim] = call("minimum", source, axis.length - 1)
        terms = where(inside, builder.take(result, where_from) * weights, 0.0)
        total, norm = (
            rows.reduce(builder, each, [x.rank], rows.Reduction.SUM).select(-1, 0)
            for each in (terms, weights)
        )
        result = builder.compute(total / norm, DType.FLOAT32, order=order_like(x))
    return as_tensor(builder, result, x.dtype)


def _register(name: str, method: _Method, has_corners: bool) -> None:
    @operator(name, whole=True)
    def by_size(builder: Builder, x: Tensor, sizes: Sequence[int], *options: Any) -> Tensor:
        align_corners, *factors = options if has_corners else (False, *options)
        return method(builder, x, _axes(x, sizes, factors, align_corners))

    @operator(f"{name}.vec", whole=True)
    def by_size_or_factors(
        builder: Builder, x: Tensor, sizes: Sequence[int] | None, *options: Any
    ) -> Tensor:
        *corners, factors = options
        if sizes is not None:
            return by_size(builder, x, sizes, *corners, *[None] * len(sizes))
        require(factors and len(factors) == x.rank - 2, "it needs sizes or scale factors")
        sizes = [int(length * factor) for length, factor in zip(x.shape[2:], factors, strict=True)]
        return by_size(builder, x, sizes, *corners, *factors)


for _dims, _prefix in enumerate(("", "bi", "tri"), 1):
    _register(f"upsample_nearest{_dims}d", _nearest, has_corners=False)
    _register(f"_upsample_nearest_exact{_dims}d", partial(_nearest, centre=0.5), has_corners=False)
    _register(f"upsample_{_prefix}linear{_dims}d", _linear, has_corners=True)
_register("upsample_bicubic2d", _cubic, has_corners=True)
_register("_upsample_bilinear2d_aa", partial(_antialiased, radius=1), has_corners=True)
_register("_upsample_bicubic2d_aa", partial(_antialiased, radius=2), has_corners=True)
