"""Launches products with quantized weights, which the kernels decode as they read them."""

from __future__ import annotations

from dataclasses import replace

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.expr import Expr
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels import gemm, tiles
from vkdelegate.kernels.operands import is_half, with_aligned_rows
from vkdelegate.kernels.projection import MOST_ROWS, Matrix, project
from vkdelegate.kernels.tiles import DOT_BLOCK, Arithmetic

_QUANTIZING_GROUP = 128
_BUFFERS_FOR_FAST = 6  # four for the operands, then the result and the flag for an overflow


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
    factors = {}
    if not half and _takes_dots(builder, matrix):
        arithmetic = Arithmetic.BYTES
        rows, factors["a_factors"] = _quantized(builder, rows, matrix.format)
    else:
        arithmetic = float_arithmetic(builder, rows, matrix)

    def adapt(step: Step) -> Step:
        source = None if shift is None else builder.source(shift, (), 0, reserved=4)
        return decoding(replace(step, inputs=step.inputs | factors, source=source), matrix)

    a, b, target = (each.expand((1, 1, *each.shape)) for each in (rows, matrix.codes, result))
    gemm.multiply_adapted(builder, a, b, target, half, adapt, arithmetic)


def float_arithmetic(builder: Builder, rows: Tensor, matrix: Matrix) -> Arithmetic:
    may_round = builder.context.half and matrix.format is not DType.FLOAT4_E2M1
    can_report = builder.features.max_buffers >= _BUFFERS_FOR_FAST
    return gemm.float_arithmetic(builder, may_round and can_report and is_half(rows))


def decoding(step: Step, matrix: Matrix) -> Step:
    """The launch of a product whose B is `matrix`, from the one that takes its codes for floats."""
    pitch = matrix.codes.strides[0] * matrix.codes.storage.dtype.bits // matrix.format.bits
    others = [info for info in step.push if info.name != "b_strides"]
    return replace(
        step,
        shader=step.shader if "a_factors" in step.inputs else f"{step.shader}.packed",
        constants=step.constants | matrix.constants,
        push=others + pushed(b_strides=(0, step.inputs["b"].shape[2] * pitch, pitch)),
        inputs=step.inputs | {"scales": matrix.scales_to_bind},
        variant=f"{step.variant} {matrix.label}",
        rounds_operands=bool(step.constants.get("SHARES_HALVES")),
    )


def _takes_dots(builder: Builder, matrix: Matrix) -> bool:
    features, codes = builder.features, matrix.codes
    lengths = matrix.depth, matrix.constants["SCALE_GROUP"], codes.offset, codes.strides[0]
    return (
        builder.context.fast
        and features.packed_dot
        and features.max_buffers >= _BUFFERS_FOR_FAST
        and matrix.format is not DType.FLOAT4_E2M1
        and not matrix.has_fifth_bits
        and all(length % DOT_BLOCK == 0 for length in lengths)
        and bool(tiles.candidates(builder.target, False, False, Arithmetic.BYTES))
    )


def _quantized(builder: Builder, rows: Tensor, weights: DType) -> tuple[Tensor, Tensor]:
    """The int8 codes of `rows`, and each block's scale and sum."""
    count, blocks = rows.shape[0], rows.shape[1] // DOT_BLOCK
    codes = builder.empty(rows.shape, DType.INT8)
    factors = builder.empty((count, blocks, 2), DType.FLOAT32)
    step = Step(
        "quantize_rows",
        ceil_div(count * blocks, _QUANTIZING_GROUP),
        {"GROUP_SIZE": _QUANTIZING_GROUP, "EVENS_FIRST": weights is DType.INT4},
        pushed(rows=count, blocks=blocks),
        outputs={"codes": codes, "factors": factors},
        source=builder.source(rows, rows.shape, 1, reserved=2),
    )
    builder.add(step)
    return codes, factors
