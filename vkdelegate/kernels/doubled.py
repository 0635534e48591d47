"""A 3x3 convolution of an image whose pixels were doubled, with 4/9 of the multiplications.

Along each axis, two of the three taps meet the same pixel `d` of the small image:

    y[2i]     = d[i - 1] g0 + d[i] (g1 + g2)
    y[2i + 1] = d[i] (g0 + g1) + d[i + 1] g2

So each of the four places in a 2x2 block of results is a 2x2 convolution of the small image.
"""

from __future__ import annotations

from functools import reduce
from itertools import product
from operator import add

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Shape, call, positions, where
from vkdelegate.ir.tensor import Place, Tensor
from vkdelegate.kernels import gemm
from vkdelegate.kernels.operands import dense_with_aligned_rows, multiplies_in_half, room_for
from vkdelegate.kernels.summed_taps import headroom, restored, shrunk
from vkdelegate.kernels.window import Window

_ONES = (1, 1)


def suits(builder: Builder, small: Tensor, weight: Tensor, window: Window) -> bool:
    return (
        window == Window((3, 3), _ONES, _ONES, _ONES)
        and weight.is_float
        and weight.storage.place is Place.WEIGHT
        and weight.shape[1] % 8 == 0
        and small.numel * weight.shape[0] >= max(builder.tuning.least_doubled_products, 1)
    )


def convolve(builder: Builder, small: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The tensors have PyTorch's order of dimensions."""
    (batch, _, height, width), outputs = small.shape, weight.shape[0]
    half = multiplies_in_half(builder, small, weight)
    image = dense_with_aligned_rows(builder, small.move(1, -1), 8, half).unsqueeze(3)
    blocks = builder.empty((batch, height, 2, width, 2, outputs), small.dtype)
    divisors = headroom(builder, weight)
    for y, x in product(range(2), repeat=2):
        filters = builder.prepacked(_summed_filters, weight, divisors, (y, x))
        window = Window((2, 2), _ONES, (1 - y, 1 - x), _ONES)
        sums: Expr = gemm.convolve(builder, image, filters.unsqueeze(0), (height, width), window)
        sums = restored(sums, divisors)
        builder.write(blocks.select(4, x).select(2, y), sums if bias is None else sums + bias)
    return builder.reshape(blocks, (batch, 2 * height, 2 * width, outputs)).move(-1, 1)


def _summed_filters(
    builder: Builder, weight: Tensor, divisors: Tensor | None, place: Shape
) -> Tensor:
    """[out, 2, 2, in] for this place in a block."""
    shape = weight.shape[0], 2, 2, weight.shape[1]
    _, row, column, _ = positions(shape)

    def share(y: int, x: int) -> Expr:
        meets = call("equal", row, (y + 1 - place[0]) // 2)
        meets &= call("equal", column, (x + 1 - place[1]) // 2)
        return where(meets, weight.narrow(2, y, 1).narrow(3, x, 1).move(1, -1), 0.0)

    result = room_for(builder, weight, shape, half=False)
    sums = reduce(add, (share(*tap) for tap in product(range(3), repeat=2)))
    builder.write(result, shrunk(sums, divisors, 3))
    return result
