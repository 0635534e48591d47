"""Factoring batches of small square matrices, and solving triangular systems."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Expr, broadcast_shapes
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels.launch import group_size

LARGEST_ORDER = 32
_GROUP_SIZE = 64  # each invocation keeps a row in the shared memory that every device has


class Factors(NamedTuple):
    """All are floats. A Cholesky factor has only `triangles`, with zeros above, and `failure`."""

    triangles: Tensor  # U, and below it L without its diagonal of ones
    swaps: Tensor  # [..., n]: the row that each step swapped its own with
    destinations: Tensor  # [..., n]: where those swaps take each row
    failure: Tensor  # [...]: the first step that had no pivot, from 1, or else 0
    parity: Tensor  # [...]: -1 after an odd number of swaps, or else 1


def factor(builder: Builder, matrices: Tensor, is_cholesky: bool = False) -> Factors:
    """For Cholesky, only the lower triangles count."""
    *batch, order, _ = matrices.shape
    if not order:
        rows = builder.empty((*batch, 0), DType.FLOAT32)
        sound, even = (builder.compute(each, DType.FLOAT32, batch) for each in (0, 1))
        return Factors(matrices, rows, rows, sound, even)
    # Four notes follow each row, so that one sink takes all the results.
    result = builder.empty((*batch, order, order + 4), DType.FLOAT32)
    size, rank = group_size(builder.features, _GROUP_SIZE), len(batch) + 1
    chains = builder.source(matrices, matrices.shape, rank), sink_into(result, rank)
    for source, sink in builder.pieces(len(batch), *chains):
        count = source.rows // order
        builder.add(
            Step(
                "factor",
                ceil_div(count, size // order),
                {"GROUP_SIZE": size, "ORDER": order, "IS_CHOLESKY": is_cholesky},
                pushed(matrices=count),
                source=source,
                sink=sink,
                variant="cholesky" if is_cholesky else "lu",
                flops=count * order**3,
            )
        )
    swaps, destinations, failure, parity = (result.select(-1, order + at) for at in range(4))
    notes = swaps, destinations, failure.select(-1, 0), parity.select(-1, 0)
    return Factors(result.narrow(-1, 0, order), *notes)


def substitute(
    builder: Builder, triangles: Tensor, sides: Expr, is_upper: bool, is_unit: bool = False
) -> Tensor:
    """The float32 X for which `triangles @ X` is `sides`. Their batches broadcast."""
    order, columns = sides.shape[-2:]
    batch = broadcast_shapes([triangles.shape[:-2], sides.shape[:-2]])
    result = builder.empty((*batch, order, columns), DType.FLOAT32)
    if result.numel:
        given = sides if isinstance(sides, Tensor) else builder.compute(sides, DType.FLOAT32)
        matrices = [
            builder.reshape(each.expand((*batch, order, width)), (prod(batch), order, width))
            for each, width in ((triangles, order), (given, columns), (result, columns))
        ]
        _substitute(builder, matrices, {"IS_UPPER": is_upper, "HAS_UNIT_DIAGONAL": is_unit})
    return result


def _substitute(builder: Builder, matrices: list[Tensor], constants: dict[str, int]) -> None:
    triangles, sides, result = matrices
    count, order, columns = result.shape
    if count > 1 and not builder.fits(*matrices):
        for span in halves(count):
            _substitute(builder, [each.narrow(0, *span) for each in matrices], constants)
        return
    size, rows = group_size(builder.features, _GROUP_SIZE), sides.transpose()
    chains = builder.source(rows, rows.shape, 2, reserved=2), sink_into(result.transpose(), 2)
    for source, sink in builder.pieces(2, *chains):
        builder.add(
            Step(
                "substitute",
                ceil_div(source.rows, size),
                {"GROUP_SIZE": size, "ORDER": order, **constants},
                pushed(systems=source.rows, per_matrix=columns, strides=triangles.strides),
                inputs={"triangle": triangles},
                source=source,
                sink=sink,
                flops=source.rows * order**2,
            )
        )
