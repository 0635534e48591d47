"""Launches exact products of int8 matrices."""

from __future__ import annotations

from dataclasses import astuple

from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Features
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import call, positions, where
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import VECTOR_BYTES, Tensor, ceil_div, round_up


def multiply(builder: Builder, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in int32."""
    result = builder.empty((a.shape[0], b.shape[1]), DType.INT32)
    left, right = (builder.prepacked(_in_chunks, each) for each in (a, b.transpose()))
    _launch(builder, left, right, result)
    return result


def _in_chunks(builder: Builder, matrix: Tensor) -> Tensor:
    """`matrix` with contiguous rows of bytes, padded with zeros to whole chunks."""
    if matrix.has_aligned_rows(VECTOR_BYTES) and matrix.storage.dtype is DType.INT8:
        return matrix
    count, length = matrix.shape
    row, column = positions((count, round_up(length, VECTOR_BYTES)))
    inside = builder.take(matrix, [row, call("minimum", column, length - 1)])
    return builder.compute(where(column < length, inside, 0), DType.INT8, order=range(2))


def _launch(builder: Builder, a: Tensor, b: Tensor, result: Tensor) -> None:
    m, n = result.shape
    if m > 1 and not builder.fits(a, result):
        for span in halves(m):
            _launch(builder, a.narrow(0, *span), b, result.narrow(0, *span))
    elif n > 1 and not builder.fits(b, result):
        for span in halves(n):
            _launch(builder, a, b.narrow(0, *span), result.narrow(1, *span))
    else:
        shader, constants = _shader(builder.features, builder.tuning.lean_integer_products)
        a_pitch, b_pitch = (each.strides[0] // VECTOR_BYTES for each in (a, b))
        step = Step(
            shader,
            ceil_div(m, constants["TILE_M"]) * ceil_div(n, constants["TILE_N"]),
            constants,
            pushed(m=m, n=n, chunks=a.shape[1] // VECTOR_BYTES, a_pitch=a_pitch, b_pitch=b_pitch),
            {"a": a, "b": b},
            sink=sink_into(result, 1, is_float=False),
            flops=2 * m * n * a.shape[1],
        )
        builder.add(step)


def _shader(features: Features, is_small: bool) -> tuple[str, dict[str, int]]:
    depth = {"STEP_CHUNKS": 2 if is_small else 4}
    if features.int8_fragment is None or 4 * features.subgroup_size > features.max_invocations:
        name = "gemm_integer.dot" if features.packed_dot else "gemm_integer"
        return name, depth | {"GROUP_SIZE": 128, "TILE_M": 32 if is_small else 64, "TILE_N": 64}
    m, n, k = astuple(features.int8_fragment)
    return "gemm_integer.cooperative", depth | {
        "GROUP_SIZE": 4 * features.subgroup_size,
        "TILE_M": 4 * m,
        "TILE_N": 4 * n,
        "FRAGMENT_M": m,
        "FRAGMENT_N": n,
        "FRAGMENT_K": k,
    }
