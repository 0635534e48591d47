"""Products with quantized weights, and of integers."""

from __future__ import annotations

import numpy as np

from vkdelegate.check import answers
from vkdelegate.check.cases.products import SELF_FINISHING
from vkdelegate.check.sketch import Sketch
from vkdelegate.check.table import case
from vkdelegate.format.dtypes import DType

OUTPUTS, DEPTH, GROUP = 136, 576, 32


def quantized_linear(s: Sketch, rows: int, stored: DType, with_zeros: bool = False) -> None:
    limit, groups = 1 << stored.bits - 1, (OUTPUTS, DEPTH // GROUP)
    x, codes = s.floats(rows, DEPTH), s.integers(-limit, limit, OUTPUTS, DEPTH, dtype=np.int8)
    scales = s.floats(*groups, scale=1 / limit)
    zeros = s.integers(-3, 4, *groups, dtype=np.int8) * with_zeros
    parameters = s.weight(scales), s.weight(zeros) if with_zeros else None
    given = s.weight(codes, DType.INT4 if stored is DType.INT4 else None)
    types = DType.INT8, -limit, limit - 1, DType.FLOAT32
    weight = s.call("torchao.dequantize_affine", given, (1, GROUP), *parameters, *types)
    exact = (codes.astype(np.float64) - zeros.repeat(GROUP, 1)) * scales.repeat(GROUP, 1)
    if s.fast:  # rows that rounding to int8 leaves as they are, stored as halves
        x = s.integers(-127, 128, rows, DEPTH) / 64
        x[:, ::GROUP] = 127 / 64
    left = s.call("aten.neg", s.input(-x)) if s.fast else s.input(x)
    s.expect(s.call("aten.linear", left, weight, None), x @ exact.T)


@case(tiled=True, tuning={"splits": (1,)})
@case(tiled=True, tuning={"splits": (1,)}, half=True)
def int4_product(s: Sketch) -> None:
    quantized_linear(s, 137, DType.INT4)


@case(tuning={"splits": (1,)})
@case(tuning={"splits": (1,)}, half=True)
@case(tuning=SELF_FINISHING, half=True)
def int8_product(s: Sketch) -> None:
    quantized_linear(s, 37, DType.INT8, with_zeros=True)


@case(tiled=True, tuning={"splits": (1,)}, half=True, fast=True)
@case(tuning={"splits": (1,), "dot_tiles": ()}, half=True, fast=True)
def fast_int4_product(s: Sketch) -> None:
    quantized_linear(s, 137, DType.INT4)


@case(tuning={"splits": (1,)}, half=True, fast=True)
def fast_int8_product(s: Sketch) -> None:
    quantized_linear(s, 37, DType.INT8, with_zeros=True)


@case()
@case(half=True)
def quantized_projections(s: Sketch) -> None:
    quantized_linear(s, 1, DType.INT4)
    quantized_linear(s, 3, DType.INT8, with_zeros=True)


@case(half=True, tuning={"least_fragment_rows": 5})
def projections_of_a_batch(s: Sketch) -> None:
    quantized_linear(s, 7, DType.INT4)
    quantized_linear(s, 5, DType.INT8, with_zeros=True)


@case(tuning={"splits": (1,)})
@case(tuning={"splits": (1,), "most_unrolled_depth": 8}, half=True)
def int5_products(s: Sketch) -> None:
    groups = (OUTPUTS, 5)  # so that rows start at both halves of a word
    codes, scales = s.integers(-16, 16, *groups, GROUP), s.integers(-99, 99, *groups, 1) / 2048
    fifth_bits = np.packbits(codes & 1, axis=2, bitorder="little").view(np.int16)
    fields = np.dstack([fifth_bits, (2 * scales).astype(np.float32).view(np.int16)[..., 1:]])
    upper = s.weight((codes >> 1).astype(np.int8).reshape(OUTPUTS, -1), DType.INT4)
    operands = upper, s.weight(fields.reshape(OUTPUTS, -1)), DType.FLOAT32
    weight = s.call("vkdelegate.dequantize_int5", *operands)
    for x in (s.floats(rows, 5 * GROUP) for rows in (2, 6, 37)):
        exact = x @ (codes * scales).reshape(OUTPUTS, -1).T
        s.expect(s.call("aten.linear", s.input(x), weight, None), exact)


@case(half=True, tuning={"splits": (1,)})
def mxfp4_products(s: Sketch) -> None:
    codes = s.integers(0, 256, 40, 64, dtype=np.uint8)
    scales = s.integers(122, 128, 40, 4, dtype=np.uint8)
    for x in (s.floats(1, 128), s.floats(37, 128)):
        operands = s.input(x.astype(np.float16)), None, s.weight(codes), s.weight(scales)
        result = s.call("vkdelegate.mxfp4_matmul", *operands, gives=DType.FLOAT16)
        s.expect(result, x @ answers.mxfp4(codes, scales).T)


@case()
def integer_product(s: Sketch) -> None:
    a, b = (s.integers(-128, 128, *shape, dtype=np.int8) for shape in ((75, 200), (200, 70)))
    a[0], b[:, 0] = -128, -128
    result = s.call("aten._int_mm", s.input(a), s.weight(b), gives=DType.INT32)
    s.expect(result, a.astype(np.int64) @ b)
