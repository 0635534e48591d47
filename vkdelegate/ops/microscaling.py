"""MXFP4. A matrix is bytes that hold two E2M1 codes each, and an E8M0 byte for every 32 codes."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.format.packings import MXFP4
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, call, cast, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels import mxfp4
from vkdelegate.kernels.mxfp4 import BIAS, BLOCK, NOT_A_NUMBER
from vkdelegate.kernels.projection import Matrix
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.ops.arguments import require
from vkdelegate.ops.packed_weights import packed_matrix
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_TOP_EXPONENT = 2  # of E2M1, whose largest value is 1.5 * 2**2


@operator("vkdelegate::quantize_mxfp4", traits=Trait.TAKES_CODES)
def quantize_mxfp4(builder: Builder, x: Tensor) -> tuple[Tensor, Tensor]:
    require(
        x.is_float and x.rank and x.numel and x.shape[-1] % BLOCK == 0,
        f"it takes rows of floats whose length is a multiple of {BLOCK}",
    )
    blocks = x.unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))
    peaks = reduce(builder, call("abs", blocks), [x.rank], Reduction.MAXIMUM)
    exponents = call("shift_right", call("sort_key", peaks), 23)
    finite = call("maximum", exponents - _TOP_EXPONENT, 0)
    scales = builder.compute(where(exponents < NOT_A_NUMBER, finite, NOT_A_NUMBER), DType.UINT8)

    def code(first: int) -> Expr:
        values = blocks.narrow(-1, first, BLOCK // 2, step=2)
        size = call("ldexp", call("abs", values), BIAS - scales)
        middle, high = call("round", size) + 2, call("minimum", call("round", size * 0.5) + 4, 7)
        level = where(size < 2, call("round", size * 2), where(size < 4, middle, high))
        return where(
            scales < NOT_A_NUMBER, cast(level, DType.INT64) + 8 * call("signbit", values), 0
        )

    codes = builder.compute(code(0) + 16 * code(1), DType.UINT8, order=range(blocks.rank))
    return builder.reshape(codes, (*x.shape[:-1], x.shape[-1] // 2)), scales.select(-1, 0)


@operator("vkdelegate::dequantize_mxfp4", traits=Trait.TAKES_CODES)
def dequantize_mxfp4(builder: Builder, codes: Tensor, scales: Tensor, dtype: DType) -> Tensor:
    _require_mxfp4(codes, scales)
    values = mxfp4.unit_values(codes.unflatten(-1, (scales.shape[-1], BLOCK // 2)))
    values = mxfp4.scaled(values, scales.unsqueeze(-1).unsqueeze(-1))
    result = builder.compute(values, dtype, order=range(codes.rank + 2))
    return builder.reshape(result, (*codes.shape[:-1], 2 * codes.shape[-1]))


@operator("vkdelegate::mxfp4_matmul", traits=Trait.TAKES_CODES)
def mxfp4_matmul(
    builder: Builder, x: Tensor, x_scales: Tensor | None, codes: Tensor, scales: Tensor
) -> Tensor:
    _require_mxfp4(codes, scales)
    require(codes.rank == 2 and codes.numel and x.rank, "the weights must be a matrix")
    weights, shape = packed_matrix(builder, MXFP4, codes, scales), (*x.shape[:-1], codes.shape[0])
    if x_scales is not None:
        _require_mxfp4(x, x_scales)
    depth = x.shape[-1] * (1 if x_scales is None else 2)
    require(depth == weights.depth, f"rows of {depth} do not suit weights of {weights.depth}")
    require(x.is_float or x_scales is not None, "the rows must be floats, or have scales")
    if not x.numel:
        return builder.empty(shape, DType.FLOAT16)

    def flat(tensor: Tensor) -> Tensor:
        return builder.reshape(tensor, (tensor.numel // tensor.shape[-1], tensor.shape[-1]))

    rows = flat(x) if x_scales is None else Matrix(flat(x), DType.FLOAT4_E2M1, flat(x_scales))
    return builder.reshape(mxfp4.multiply(builder, rows, weights, DType.FLOAT16), shape)


def _require_mxfp4(codes: Tensor, scales: Tensor) -> None:
    require(
        codes.dtype is scales.dtype is DType.UINT8
        and scales.rank
        and codes.shape == (*scales.shape[:-1], scales.shape[-1] * BLOCK // 2),
        f"MXFP4 is uint8 codes of the shape [..., K/2], and uint8 scales of [..., K/{BLOCK}]",
    )
