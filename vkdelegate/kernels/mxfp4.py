"""Launches products of MXFP4 matrices: blocks of 32 E2M1 codes, each block with an E8M0 scale.

The tiled kernels multiply weights that are already scaled, which float16 and even float32 cannot
always hold. So the GPU looks at the range of the scales. Where that is too wide, the kernel for few
rows, which scales each block's sum instead, does the work again.
"""

from __future__ import annotations

import math
from functools import reduce
from operator import or_

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, as_expr, as_float, call, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels import rows as row_kernels
from vkdelegate.kernels.operands import is_half
from vkdelegate.kernels.packed import multiply_tiled
from vkdelegate.kernels.projection import MOST_ROWS, Matrix, Mode, project
from vkdelegate.kernels.rows import Reduction

BLOCK = 32
BIAS, NOT_A_NUMBER = 127, 255  # of the scales
_HALF_TOP = 13  # 6 * 2**13 is the largest value that float16 holds
_HALF_SPAN = 26  # and 0.5 * 2**(13 - 26) the smallest normal one
_FLOAT_REACH = 50  # products of two such powers of two stay far inside float32


def nibble(byte: Expr, which: Expr) -> Expr:
    return call("shift_right", byte, which * 4)


def unit_values(codes: Tensor) -> Expr:
    """The E2M1 numbers in bytes of the shape [..., n], as [..., n, 2]."""
    return unit_value(nibble(codes.unsqueeze(-1), Position(2)))


def unit_value(code: Expr) -> Expr:
    size = as_float(code & 7)
    value = where(size < 5, size * 0.5, where(size < 7, size - 2, 6.0))
    return where(code & 8, -value, value)


def scaled(values: Expr, scales: Expr) -> Expr:
    return where(scales < NOT_A_NUMBER, call("ldexp", values, scales - BIAS), math.nan)


def multiply(builder: Builder, a: Tensor | Matrix, b: Matrix, dtype: DType) -> Tensor:
    """`a @ b.T`, where `a` is floats or MXFP4 too."""
    count = (a if isinstance(a, Tensor) else a.codes).shape[0]
    result = builder.empty((count, b.codes.shape[0]), DType.FLOAT32)
    if count <= MOST_ROWS and isinstance(a, Tensor):
        project(builder, a.unsqueeze(1), b, result)
        return builder.compute(result, dtype)

    shape = (count, 1, b.depth // BLOCK, BLOCK)
    if isinstance(a, Tensor):
        values, scales = builder.reshape(a, shape), as_expr(BIAS)
    else:
        assert a.scales is not None
        values = builder.compute(unit_values(a.codes), DType.FLOAT16, order=range(3))
        values = builder.reshape(values, shape)
        scales = builder.reshape(a.scales, (*shape[:3], 1))
    if count > MOST_ROWS:
        half = builder.features.fragment is not None and (builder.context.half or is_half(values))
        ranges = [_Range(builder, each, half) for each in (b, a) if isinstance(each, Matrix)]
        left = values
        if isinstance(a, Matrix):
            shifted = call("ldexp", values, scales - BIAS - ranges[1].shift)
            left = builder.compute(shifted, DType.FLOAT16 if half else DType.FLOAT32)
        tiled = builder.empty(result.shape, DType.FLOAT32)
        shift = as_float(ranges[0].shift) if half else None
        multiply_tiled(builder, builder.reshape(left, (count, b.depth)), b, tiled, half, shift)
        restoring = builder.compute(sum(each.shift for each in ranges), DType.INT32)
        builder.write(result, call("ldexp", tiled, restoring))
        is_needed = builder.compute(reduce(or_, [each.is_wide for each in ranges]), DType.INT32)
        scales = where(is_needed, scales, -1)
    project(builder, values, b, result, Mode.BLOCK_SCALED, as_float(scales))
    return builder.compute(result, dtype)


class _Range:
    """`shift` is what to take off a matrix's exponents so that its values fit the tiles."""

    def __init__(self, builder: Builder, matrix: Matrix, half: bool) -> None:
        extremes = builder.prepacked(_extreme_exponents, matrix.codes, matrix.scales)
        lowest, highest = extremes.select(0, 0), extremes.select(0, 1)
        self.shift = call("maximum", highest, -_FLOAT_REACH) - _HALF_TOP if half else as_expr(0)
        self.is_wide = (lowest < -_FLOAT_REACH) | (highest > _FLOAT_REACH)
        if half:
            self.is_wide |= highest - lowest > _HALF_SPAN


def _extreme_exponents(builder: Builder, codes: Tensor, scales: Tensor) -> Tensor:
    """The lowest leaves out blocks of zeros, to which quantizers give the lowest scale of all."""
    exponents = as_float(scales.unsqueeze(2)) - BIAS
    is_used = codes.unflatten(1, (scales.shape[1], BLOCK // 2)) & 0x77
    used = where(is_used, exponents, float(BIAS))
    lowest = row_kernels.reduce(builder, used, range(3), Reduction.MINIMUM)
    highest = row_kernels.reduce(builder, exponents, range(3), Reduction.MAXIMUM)
    both = builder.compute(where(Position(2) < 1, lowest, highest), DType.INT32)
    return builder.reshape(both, (2,))
