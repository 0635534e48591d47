"""Unfolds images into columns of patches, and folds them back."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Operand, Shape, call, clamp, positions, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.kernels.window import Window
from vkdelegate.ops.arguments import as_tensor, per_dimension, require
from vkdelegate.ops.padding import constant_pad
from vkdelegate.ops.table import operator


def _geometry(image: Shape, *arguments: Sequence[int]) -> tuple[Window, Shape]:
    """The window, and how many places it takes along each axis."""
    size, dilation, padding, stride = (per_dimension(each, 2) for each in arguments)
    require(
        min(size + dilation + stride) > 0 <= min(padding), "the window's sizes must be positive"
    )
    places = tuple(
        (length + 2 * padding[axis] - dilation[axis] * (size[axis] - 1) - 1) // stride[axis] + 1
        for axis, length in enumerate(image)
    )
    require(min(places) > 0, f"an image of {image} is too small for a window of {size}")
    return Window(size, stride, padding, dilation), places


@operator("im2col", whole=True)
def im2col(builder: Builder, x: Tensor, *geometry: Sequence[int]) -> Tensor:
    require(x.rank in (3, 4), "it takes an image or a batch of them")
    window, places = _geometry(x.shape[-2:], *geometry)
    top, left = window.padding
    padded = constant_pad(builder, x, (left, left, top, top), 0)
    steps = zip(padded.strides[-2:] * 2, window.dilation + window.stride, strict=True)
    patches = padded.restride(
        (*x.shape[:-2], *window.size, *places),
        (*padded.strides[:-2], *(stride * step for stride, step in steps)),
    )
    return builder.reshape(patches, (*x.shape[:-3], x.shape[-3] * prod(window.size), prod(places)))


@operator("col2im", whole=True)
def col2im(builder: Builder, x: Tensor, size: Sequence[int], *geometry: Sequence[int]) -> Tensor:
    """Each pixel sums the taps that fall on it, so no two stores meet."""
    require(x.rank in (2, 3), "it takes a matrix of patches or a batch of them")
    image = per_dimension(size, 2)
    window, places = _geometry(image, *geometry)
    channels = x.shape[-2] // prod(window.size)
    patches = x.unflatten(-1, places).unflatten(-3, (channels, *window.size))
    shape = (*x.shape[:-2], channels, *image)
    *planes, row, column, tap_row, tap_column = positions((*shape, *window.size))
    lands: Operand = True
    place = []
    for axis, (pixel, tap) in enumerate(((row, tap_row), (column, tap_column))):
        start = pixel + window.padding[axis] - tap * window.dilation[axis]
        place.append(clamp(start // window.stride[axis], 0, places[axis] - 1))
        lands = call("equal", place[-1] * window.stride[axis], start) & lands
    terms = where(lands, builder.take(patches, [*planes, tap_row, tap_column, *place]), 0)
    total = reduce(builder, terms, [len(shape), len(shape) + 1], Reduction.SUM)
    return as_tensor(builder, builder.reshape(total, shape), x.dtype)
