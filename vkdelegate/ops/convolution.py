"""Convolution in one to three dimensions. Results are channels-last in memory."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from operator import add, floordiv, mul

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Shape, as_expr, call, clamp, positions, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels import doubled, gemm, winograd
from vkdelegate.kernels.operands import is_half, multiplies_in_half, room_like
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.kernels.window import Window, depthwise
from vkdelegate.ops.arguments import along, as_tensor, per_dimension, require
from vkdelegate.ops.fused_operands import Origins, before_doubling
from vkdelegate.ops.matmul import product
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


@operator("convolution", traits=Trait.LAYER | Trait.BIAS_THIRD)
def convolution(
    builder: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *,
    origins: Origins = (),
) -> Tensor:
    dims = x.rank - 2
    require(1 <= dims <= 3 and weight.rank == x.rank, "it convolves in one to three dimensions")
    require(x.is_float == weight.is_float, "it convolves numbers of one kind")
    require(groups > 0 and weight.numel, "it needs at least one group and one weight")
    steps, pads, gaps = (per_dimension(values, dims) for values in (stride, padding, dilation))
    require(min(steps + gaps) > 0, "strides and dilations must be positive")
    window = Window(weight.shape[2:], steps, pads, gaps, transposed)
    size = _result_size(x.shape[2:], window, per_dimension(output_padding, dims))
    small = before_doubling(origins, x)
    if small is not None and groups == 1 and doubled.suits(builder, small, weight, window):
        return doubled.convolve(builder, small, weight, bias)

    filters = weight.unflatten(0, (groups, weight.shape[0] // groups))
    filters = (filters.transpose(1, 2) if transposed else filters).move(
        2, -1
    )  # groups, out, taps, in
    image = x.move(1, -1).unflatten(-1, (groups, filters.shape[-1]))
    result: Expr = _convolve(builder, image, filters, size, window).move(-1, 1)
    return as_tensor(builder, result if bias is None else result + along(bias, 1, x.rank), x.dtype)


def _result_size(image: Shape, window: Window, extra: Shape) -> Shape:
    size = []
    for dim, length in enumerate(image):
        reach = window.dilation[dim] * (window.size[dim] - 1) - 2 * window.padding[dim]
        if window.transposed:
            size.append((length - 1) * window.stride[dim] + reach + extra[dim] + 1)
        else:
            size.append((length - reach - 1) // window.stride[dim] + 1)
    require(min(size) > 0, f"an image of {image} is too small for a kernel of {window.size}")
    return tuple(size)


def _convolve(
    builder: Builder, image: Tensor, filters: Tensor, size: Shape, window: Window
) -> Tensor:
    groups, outputs, channels = filters.shape[0], filters.shape[1], filters.shape[-1]
    if not image.numel:
        return builder.compute(0, DType.FLOAT32, (image.shape[0], *size, groups * outputs))
    if not image.is_float:
        return _convolve_integers(builder, image, filters, size, window)
    if groups > 1 and channels == outputs == 1:
        return depthwise(
            builder,
            image.select(-1, 0),
            filters.select(-1, 0).select(1, 0).move(0, -1),
            size,
            window,
        )
    if groups == 1 and window.transposed and _has_whole_blocks(image.shape[1:-2], size, window):
        return _spread_blocks(builder, image, filters.select(0, 0), size, window)
    if groups == 1 and not window.transposed and not any(window.padding):
        if max(window.size + window.stride) == 1:
            return product(
                builder,
                image.select(-2, 0),
                builder.reshape(filters, (outputs, channels)).transpose(),
            )
        if window.size == window.stride and max(window.dilation) == 1 and channels % 8:
            return _multiply_patches(builder, image.select(-2, 0), filters.select(0, 0), size)
    if groups == 1 and not multiplies_in_half(builder, image, filters):
        operands = image.select(-2, 0), filters.select(0, 0), size, window
        if winograd.suits(builder, *operands):
            return winograd.convolve(builder, *operands)
    if (joined := _groups_to_join(builder, filters)) > 1:
        image = builder.reshape(image, (*image.shape[:-2], groups // joined, joined * channels))
        filters = builder.prepacked(_block_diagonal, filters, joined)
    return gemm.convolve(builder, image, filters, size, window)


def _convolve_integers(
    builder: Builder, image: Tensor, filters: Tensor, size: Shape, window: Window
) -> Tensor:
    """A plain sum of products, exact in int64."""
    (batch, *sides, _, _), dims = image.shape, len(size)
    sample, *at = positions((batch, *size, *filters.shape))
    pixels, group, taps, channel = at[:dims], at[dims], at[dims + 2 : -1], at[-1]
    places, is_inside = [], as_expr(True)
    for dim, (pixel, tap, side) in enumerate(zip(pixels, taps, sides, strict=True)):
        stride, shift = window.stride[dim], tap * window.dilation[dim] - window.padding[dim]
        place = (pixel - shift) // stride if window.transposed else pixel * stride + shift
        if window.transposed:
            is_inside &= call("equal", place * stride + shift, pixel)
        is_inside &= (place >= 0) & (place < side)
        places.append(clamp(place, 0, side - 1))
    terms = where(is_inside, builder.take(image, [sample, *places, group, channel]), 0) * filters
    sums = reduce(builder, terms, range(dims + 3, len(terms.shape)), Reduction.SUM)
    return builder.reshape(sums, (batch, *size, prod(filters.shape[:2])))


def _groups_to_join(builder: Builder, filters: Tensor) -> int:
    """Matrix units multiply a few zeros faster than they fill a tile with one narrow group."""
    if not (builder.context.half and builder.features.fragment):
        return 1
    most = builder.tuning.least_group_width // max(filters.shape[1], filters.shape[-1])
    return max(count for count in range(1, max(most, 1) + 1) if filters.shape[0] % count == 0)


def _block_diagonal(builder: Builder, filters: Tensor, joined: int) -> Tensor:
    """The filters of `joined` groups as those of one, with zeros for the others' channels."""
    groups, outputs, *taps, channels = filters.shape
    shape = (groups // joined, joined, outputs, *taps, joined, channels)
    _, writer, *_, reader, _ = positions(shape)
    blocks = filters.unflatten(0, (groups // joined, joined)).unsqueeze(len(shape) - 2)
    result = room_like(builder, shape, filters)
    builder.write(result, where(call("equal", writer, reader), blocks, 0.0))
    return builder.reshape(result, (groups // joined, joined * outputs, *taps, joined * channels))


def _has_whole_blocks(image: Shape, size: Shape, window: Window) -> bool:
    """Whether a transposed window is a whole number of strides, and reaches all of the result."""
    is_spread = max(window.stride) > 1 or max(window.size) == 1
    sides = zip(image, size, window.size, window.stride, window.padding, strict=True)
    return (
        is_spread
        and max(window.dilation) == 1
        and all(
            taps % step == 0 and cut + wanted <= (length - 1) * step + taps
            for length, wanted, taps, step, cut in sides
        )
    )


def _spread_blocks(
    builder: Builder, image: Tensor, filters: Tensor, size: Shape, window: Window
) -> Tensor:
    """A transposed convolution that multiplies no zeros.

    Each place in a block of one stride meets only every so-manyth tap. So a plain convolution makes
    whole blocks, with those places as more filters.
    """
    dims, outputs = len(size), filters.shape[0]
    stacked = builder.prepacked(_filters_by_place, filters, window.stride)
    taps, ones = stacked.shape[1:-1], (1,) * dims
    plain = Window(taps, ones, tuple(each - 1 for each in taps), ones)
    counts = tuple(map(add, image.shape[1:-2], plain.padding))
    blocks = _convolve(builder, image, stacked.unsqueeze(0), counts, plain)
    blocks = blocks.unflatten(-1, (*window.stride, outputs))
    for axis in range(dims):
        blocks = blocks.move(1 + dims + axis, 2 + 2 * axis)
    result = builder.reshape(blocks, (image.shape[0], *map(mul, counts, window.stride), outputs))
    for axis in range(dims):
        result = result.narrow(1 + axis, window.padding[axis], size[axis])
    return result


def _filters_by_place(builder: Builder, filters: Tensor, stride: Shape) -> Tensor:
    """From [out, *taps, in] to [places * out, *fewer taps, in], with the taps reversed."""
    (outputs, *sides, channels), dims = filters.shape, len(stride)
    taps = tuple(map(floordiv, sides, stride))
    shape = (*stride, outputs, *taps, channels)
    at = positions(shape)
    picked = [
        (count - 1 - tap) * step + place
        for count, tap, step, place in zip(taps, at[dims + 1 :], stride, at)
    ]
    result = room_like(builder, shape, filters)
    builder.write(result, builder.take(filters, [at[dims], *picked, at[-1]]))
    return builder.reshape(result, (prod(stride) * outputs, *taps, channels))


def _multiply_patches(builder: Builder, image: Tensor, filters: Tensor, size: Shape) -> Tensor:
    """Windows that tile the image are rows of a matrix already, and need no padded channels."""
    (batch, *_, channels), (outputs, *taps, _) = image.shape, filters.shape
    steps = image.strides[1:-1]
    strides = (
        image.strides[0],
        *(step * tap for step, tap in zip(steps, taps, strict=True)),
        image.strides[-1],
        *steps,
    )
    patches = image.restride((batch, *size, channels, *taps), strides)
    depth = channels * prod(taps)
    rows = builder.copy(patches)
    if builder.context.half and not is_half(rows):
        rows.storage.narrow()
    columns = builder.reshape(filters.move(-1, 1), (outputs, depth)).transpose()
    return product(builder, builder.reshape(rows, (batch, *size, depth)), columns)
