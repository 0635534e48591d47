"""Samples images and volumes at coordinates that come from data."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Operand, Position, call, clamp, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.ops.arguments import require
from vkdelegate.ops.indexing import placed
from vkdelegate.ops.layouts import compute_like
from vkdelegate.ops.resizing import cubic_weight, interpolate
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


class _Mode(IntEnum):
    LINEAR = 0
    NEAREST = 1
    CUBIC = 2


class _Padding(IntEnum):
    ZEROS = 0
    BORDER = 1
    REFLECTION = 2


@operator("grid_sampler_2d", "grid_sampler_3d", whole=True, traits=Trait.SAMPLES)
def grid_sampler(
    builder: Builder, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    dims, lengths = x.rank - 2, x.shape[2:]
    require(x.is_float and grid.is_float and all(lengths), "it samples images of floats")
    require(
        dims > 0 and (grid.rank, grid.shape[0], grid.shape[-1]) == (x.rank, x.shape[0], dims),
        f"a grid of shape {grid.shape} does not fit images of shape {x.shape}",
    )
    require(mode in list(_Mode) and padding in list(_Padding), "the mode is unknown")
    rank = x.rank + dims if mode == _Mode.CUBIC else x.rank  # cubic taps are dimensions
    image = [Position(size, dim, rank) for dim, size in enumerate(x.shape[:2])]

    def read(pixel: Sequence[Expr]) -> Expr:
        inside: Operand = True
        where_from = []
        for position, length in zip(pixel, lengths, strict=True):
            where_from.append(clamp(call("to_long", position), 0, length - 1))
            inside = (position >= 0.0) & (position < float(length)) & inside
        return where(inside, builder.take(x, [*image, *where_from]), 0.0)

    def confine(coordinates: Sequence[Expr]) -> list[Expr]:
        pairs = zip(coordinates, lengths, strict=True)
        return [_confined(at, length, _Padding(padding), align_corners) for at, length in pairs]

    coordinates = []
    for axis, length in enumerate(lengths):
        shifted = placed(grid.select(-1, dims - 1 - axis).unsqueeze(1), 0, rank) + 1.0
        coordinates.append(
            shifted * ((length - 1) / 2) if align_corners else shifted * (length / 2) - 0.5
        )
    shape = (*x.shape[:2], *grid.shape[1:-1])
    if mode == _Mode.NEAREST:
        value = read([call("round", at) for at in confine(coordinates)])
    elif mode == _Mode.LINEAR:
        value = interpolate(read, [_two_taps(at) for at in confine(coordinates)])
    else:
        taps = [
            call("floor", at) + (Position(4, dim, rank) - 1)
            for dim, at in enumerate(coordinates, x.rank)
        ]
        value = read(confine(taps))
        for tap, at in zip(taps, coordinates, strict=True):
            value = value * cubic_weight(call("abs", at - tap))
        value = builder.reshape(reduce(builder, value, range(x.rank, rank), Reduction.SUM), shape)
    return compute_like(builder, value, x, shape)


def _two_taps(coordinate: Expr) -> list[tuple[Expr, Expr]]:
    before = call("floor", coordinate)
    fraction = coordinate - before
    return [(before, 1.0 - fraction), (before + 1.0, fraction)]


def _confined(coordinate: Expr, length: int, padding: _Padding, align_corners: bool) -> Expr:
    if padding is _Padding.ZEROS:
        return coordinate
    if padding is _Padding.REFLECTION and length > 1:
        low, period = (0.0, 2.0 * (length - 1)) if align_corners else (-0.5, 2.0 * length)
        distance = call("abs", coordinate - low)
        # Rounding can leave this just outside its period, which reflects to the same place.
        within = call("abs", distance - call("floor", distance * (1 / period)) * period)
        coordinate = call("minimum", within, call("abs", period - within)) + low
    # As in PyTorch, NaN goes to the first pixel.
    return where(coordinate > 0.0, call("minimum", coordinate, float(length - 1)), 0.0)
