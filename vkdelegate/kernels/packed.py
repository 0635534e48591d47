"""Launches products with quantized weights, which the kernels decode as they read them."""

from __future__ import annotations

from dataclasses import replace

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.expr import Expr
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels import gemm
from vkdelegate.kernels.operands import with_aligned_rows
from vkdelegate.kernels.projection import MOST_ROWS, Matrix, project


def multiply(builder: Builder, rows: Tensor, matrix: Matrix, half: bool) -> Tensor:
    """`rows @ matrix.T` for integer codes, on cooperative matrices if `half`."""
    result = builder.empty((rows.shape[0], matrix.codes.shape[0]), DType.FLOAT32)
    if rows.shape[0] <= MOST_ROWS:
        project(builder, rows.unsqueeze(1), matrix, result)
    else:
        multiply_tiled(builder, rows, matrix, result, half)
    return result


def multiply_tiled(
    builder: Builder,
    rows: Tensor,
    matrix: Matrix,
    result: Tensor,
    half: bool,
    scale_shift: Expr | None = None,
) -> None:
    """See glsl/packed/loader.glsl."""
    rows = with_aligned_rows(builder, rows, 8 if half else 4, half)
    for part, columns in matrix.pieces(builder, result):
        _launch(builder, rows, part, columns, half, scale_shift)


def _launch(
    builder: Builder, rows: Tensor, matrix: Matrix, result: Tensor, half: bool, shift: Expr | None
) -> None:
    if not builder.fits(rows, result) and rows.shape[0] > 1:
        for span in halves(rows.shape[0]):
            _launch(builder, rows.narrow(0, *span), matrix, result.narrow(0, *span), half, shift)
        return
    codes = matrix.codes
    pitch = codes.strides[0] * codes.storage.dtype.bits // matrix.format.bits

    def decoding(step: Step) -> Step:
        others = [info for info in step.push if info.name != "b_strides"]
        return replace(
            step,
            shader=f"{step.shader}.packed",
            constants=step.constants | matrix.constants,
            push=others + pushed(b_strides=(0, 0, pitch)),
            inputs=step.inputs | {"scales": matrix.scales_to_bind},
            source=None if shift is None else builder.source(shift, (), 0, reserved=4),
            variant=f"{step.variant} {matrix.format}",
        )

    a, b, target = (each.expand((1, 1, *each.shape)) for each in (rows, codes, result))
    gemm.multiply_decoding(builder, a, b, target, half, decoding)
