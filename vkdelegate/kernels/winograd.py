"""3x3 convolutions by Winograd's F(2x2, 3x3): sixteen products, with 4/9 of the multiplications.

Along each axis, four pixels `d` and three taps `g` give two results:

    m0 = (d0 - d2) g0                    y0 = m0 + m1 + m2
    m1 = (d1 + d2) (g1 + g0 + g2) / 2    y1 = m1 - m2 - m3
    m2 = (d1 - d2) (g1 - g0 - g2) / 2
    m3 = (d1 - d3) g2
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import product
from operator import add

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Shape, call, clamp, positions, where
from vkdelegate.ir.tensor import Place, Tensor, ceil_div
from vkdelegate.kernels import gemm
from vkdelegate.kernels.operands import room_for
from vkdelegate.kernels.summed_taps import headroom, restored, shrunk
from vkdelegate.kernels.window import Window


def suits(builder: Builder, x: Tensor, filters: Tensor, size: Shape, window: Window) -> bool:
    """Its transformed operands are four times as large, which only wide layers repay."""
    if (window.size, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)):
        return False
    blocks = x.shape[0] * ceil_div(size[0], 2) * ceil_div(size[1], 2)
    narrow, wide = sorted((filters.shape[0], filters.shape[3]))
    return (
        not window.transposed
        and not builder.context.fast
        and filters.storage.place is Place.WEIGHT
        and narrow >= builder.tuning.least_winograd_channels
        and blocks >= builder.tuning.least_winograd_blocks
        and DType.FLOAT32.byte_size(16 * max(blocks, narrow) * wide)
        <= builder.features.max_binding_bytes
    )


def convolve(builder: Builder, x: Tensor, filters: Tensor, size: Shape, window: Window) -> Tensor:
    """[batch, height, width, in] by [out, 3, 3, in]. The result is [batch, *size, out]."""
    (batch, *_, channels), outputs = x.shape, filters.shape[0]
    down, across = (ceil_div(each, 2) for each in size)
    blocks = _transformed_image(builder, x, (down, across), window.padding)
    sums = builder.empty((4, 4, batch * down * across, outputs), DType.FLOAT32)
    rows = builder.reshape(blocks, (*sums.shape[:3], channels))
    divisors = headroom(builder, filters)
    columns = builder.prepacked(_transformed_filters, filters, divisors).transpose()
    gemm.multiply(builder, rows, columns, sums)

    shape = batch, down, 2, across, 2, outputs
    by_block = builder.reshape(sums, (4, 4, batch, down, across, outputs)).permute(
        (2, 3, 0, 4, 1, 5)
    )
    _, _, y, _, x_in_block, _ = positions(shape)

    def combined(terms: list[Expr], place: Expr) -> Expr:
        return terms[0] + where(place < 1, terms[1] + terms[2], -(terms[1] + terms[2]))

    lines = [
        combined([by_block.narrow(2, i, 2).narrow(4, j, 2) for j in range(3)], x_in_block)
        for i in range(3)
    ]
    result = builder.compute(restored(combined(lines, y), divisors), DType.FLOAT32, order=range(6))
    whole = builder.reshape(result, (batch, 2 * down, 2 * across, outputs))
    return whole.narrow(1, 0, size[0]).narrow(2, 0, size[1])


def _transformed_image(builder: Builder, x: Tensor, blocks: Shape, padding: Shape) -> Tensor:
    """[4, 4, batch, *blocks, channels]"""
    batch, height, width, channels = x.shape
    i, j, image, down, across, channel = positions((4, 4, batch, *blocks, channels))

    def pixel(row: Expr, column: Expr) -> Expr:
        wanted = 2 * down + row - padding[0], 2 * across + column - padding[1]
        inside = clamp(wanted[0], 0, height - 1), clamp(wanted[1], 0, width - 1)
        is_inside = call("equal", wanted[0], inside[0]) & call("equal", wanted[1], inside[1])
        return where(is_inside, builder.take(x, [image, *inside, channel]), 0.0)

    def combined(index: Expr, value_at: Callable[[Expr], Expr]) -> Expr:
        first, second = value_at(call("minimum", index, 1)), value_at(call("maximum", index, 2))
        return first + where(call("equal", index, 1), second, -second)

    value = combined(i, lambda row: combined(j, lambda column: pixel(row, column)))
    return builder.compute(value, DType.FLOAT32, order=range(6))


def _transformed_filters(builder: Builder, filters: Tensor, divisors: Tensor | None) -> Tensor:
    """[4, 4, out, in]"""
    i, j, _, _ = positions((4, 4, filters.shape[0], filters.shape[3]))

    def share(index: Expr, tap: int) -> Expr:
        middle = 0.5 if tap == 1 else where(index < 2, 0.5, -0.5)
        return where(index < 1, float(tap == 0), where(index < 3, middle, float(tap == 2)))

    terms = [
        share(i, y) * share(j, x) * filters.select(1, y).select(1, x)
        for y, x in product(range(3), repeat=2)
    ]
    result = room_for(builder, filters, terms[0].shape, half=False)
    builder.write(result, shrunk(reduce(add, terms), divisors, 1))
    return result
