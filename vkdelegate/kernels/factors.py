"""Factoring batches of small matrices, and solving triangular systems."""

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

LARGEST_ORDER = 32
_SHARED_FLOATS = 4095  # every device has room for these, and a word more
_GROUP_SIZE = 64  # invocations that can each keep a row there
_PASSES = {"factor": 1, "householder": 4, "jacobi": 80}  # roughly, in cubes of the order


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
    constants = {"ORDER": order, "IS_CHOLESKY": is_cholesky}
    _add_teams(builder, "factor", constants, _GROUP_SIZE // order, matrices, result)
    swaps, destinations, failure, parity = (result.select(-1, order + at) for at in range(4))
    notes = swaps, destinations, failure.select(-1, 0), parity.select(-1, 0)
    return Factors(result.narrow(-1, 0, order), *notes)


def reflect(builder: Builder, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The square Q, and R. No matrix may be empty."""
    *batch, rows, columns = matrices.shape
    result = builder.empty((*batch, columns + rows, rows), DType.FLOAT32)
    constants, teams = {"ROWS": rows, "COLUMNS": columns}, _GROUP_SIZE // (columns + rows)
    _add_teams(builder, "householder", constants, teams, matrices.transpose(), result)
    return result.narrow(-2, columns, rows), result.narrow(-2, 0, columns).transpose()


def rotate(builder: Builder, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """A V, whose columns are orthogonal, and the rotation V. A must be scaled to about 1."""
    *batch, rows, columns = matrices.shape
    result = builder.empty((*batch, columns, rows + columns), DType.FLOAT32)
    teams = min(
        _GROUP_SIZE // ceil_div(columns, 2), _SHARED_FLOATS // (columns * (rows + columns | 1))
    )
    constants = {"ROWS": rows, "COLUMNS": columns, "TEAMS": teams}
    _add_teams(builder, "jacobi", constants, teams, matrices.transpose(), result)
    return result.narrow(-1, 0, rows).transpose(), result.narrow(-1, rows, columns).transpose()


def _add_teams(
    builder: Builder,
    shader: str,
    constants: dict[str, int],
    teams: int,
    matrices: Tensor,
    result: Tensor,
) -> None:
    """A workgroup has this many teams, each with a matrix that it reads and writes by rows."""
    rank = matrices.rank - 1
    chains = builder.source(matrices, matrices.shape, rank), sink_into(result, rank)
    for source, sink in builder.pieces(rank - 1, *chains):
        count = source.rows // matrices.shape[-2]
        builder.add(
            Step(
                shader,
                ceil_div(count, teams),
                {"GROUP_SIZE": _GROUP_SIZE, **constants},
                pushed(matrices=count),
                source=source,
                sink=sink,
                flops=count * _PASSES[shader] * max(matrices.shape[-2:]) ** 3,
            )
        )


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
    rows = sides.transpose()
    chains = builder.source(rows, rows.shape, 2, reserved=2), sink_into(result.transpose(), 2)
    for source, sink in builder.pieces(2, *chains):
        builder.add(
            Step(
                "substitute",
                ceil_div(source.rows, _GROUP_SIZE),
                {"GROUP_SIZE": _GROUP_SIZE, "ORDER": order, **constants},
                pushed(systems=source.rows, per_matrix=columns, strides=triangles.strides),
                inputs={"triangle": triangles},
                source=source,
                sink=sink,
                flops=source.rows * order**2,
            )
        )
