"""Launches products of up to a fragment's height of rows with weights, on matrix units."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Target
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import VECTOR_BYTES, Tensor, ceil_div
from vkdelegate.kernels.launch import power_of_two_above, power_of_two_below
from vkdelegate.kernels.operands import dense_with_aligned_rows
from vkdelegate.kernels.projection import Matrix, chunk_length

_FORMATS = (DType.FLOAT16, DType.INT8, DType.UINT8, DType.INT4)
_BUFFERS = 5  # the rows, the weights, their scales, the result and the flag for an overflow
_MOST_ACROSS = 4  # that the shader spells out
_TABLE_BYTES = 64  # of shared memory, which glsl/packed/chunks.glsl declares for every format


def suits(target: Target, rows: int, matrix: Matrix) -> bool:
    """Only the weights are ever cut, so the rows and the result must each fit a binding."""
    features, tuning, unit = target.features, target.tuning, target.features.fragment
    is_int4 = matrix.format is DType.INT4
    least_rows = tuning.least_int4_fragment_rows if is_int4 else tuning.least_fragment_rows
    return (
        unit is not None
        and unit.m == unit.n == 8 * features.subgroup_size // unit.k  # eight halves an invocation
        and least_rows <= rows <= unit.m
        and matrix.format in _FORMATS
        and features.max_buffers >= _BUFFERS
        and DType.FLOAT32.byte_size(rows * max(matrix.codes.shape)) <= features.max_binding_bytes
    )


def multiply(builder: Builder, rows: Tensor, matrix: Matrix) -> Tensor:
    """`rows @ matrix.T`. See glsl/projection_cooperative.comp."""
    result = builder.empty((rows.shape[0], matrix.codes.shape[0]), DType.FLOAT32)
    rows = dense_with_aligned_rows(builder, rows, 8, half=True)
    for part, columns in matrix.pieces(builder, result):
        (m, n), k = columns.shape, part.depth
        constants, groups = _layout(builder.target, part, m)
        step = Step(
            "projection_cooperative",
            groups,
            constants | part.constants,
            pushed(m=m, n=n, k=k, pitch=part.pitch),
            {"rows": rows, "weights": part.codes, "scales": part.scales_to_bind},
            sink=sink_into(columns, 1),
            variant=part.label,
            flops=2 * m * n * k,
        )
        builder.add(step)
    return result


def _layout(target: Target, matrix: Matrix, rows: int) -> tuple[dict[str, int], int]:
    """The shader's constants, and its count of workgroups."""
    features, tuning, unit = target.features, target.tuning, target.features.fragment
    assert unit is not None
    fragments, size = ceil_div(matrix.codes.shape[0], unit.n), features.subgroup_size
    run = power_of_two_below(min(max(tuning.fragment_run, unit.k // 8), size))
    # Wide workgroups share the rows that they fetch.
    across = min(fragments // tuning.cores, tuning.most_fragments_across, _MOST_ACROSS)
    across = power_of_two_below(across)
    groups = ceil_div(fragments, across)
    area = VECTOR_BYTES * unit.m * max(run | 1, across * unit.n // 4)
    subgroups = min(
        (features.max_shared_bytes - _TABLE_BYTES) // area,
        features.max_invocations // size,
        max(tuning.fragment_invocations_per_core * tuning.cores // (groups * size), 2),
        power_of_two_above(ceil_div(matrix.depth, run * chunk_length(matrix.format))),
    )
    constants = {"GROUP_SIZE": power_of_two_below(subgroups) * size, "ACROSS": across, "RUN": run}
    return constants | {"ROWS": max(power_of_two_above(rows), size // run)}, groups
