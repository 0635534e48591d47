"""Inverses, solutions, determinants and factors of small matrices.

As in PyTorch, a matrix is singular only if a pivot is exactly 0.
"""

from __future__ import annotations

import math

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import (
    Expr,
    Position,
    as_expr,
    as_float,
    broadcast_shapes,
    call,
    cast,
    positions,
    where,
)
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.factors import LARGEST_ORDER, Factors, factor, substitute
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.ops.arguments import ensured, require
from vkdelegate.ops.matmul import product
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait
from vkdelegate.ops.views import diagonal

SENSITIVE = Trait.GROWS | Trait.MAGNIFIES | Trait.POLE
_SINGULAR = "a matrix is singular"
_NOT_POSITIVE = "a matrix is not positive-definite"
_TAYLOR_TERMS = 10  # enough for a norm of 1
_MOST_HALVINGS = 20  # each doubles the rounding error


def require_small(matrices: Tensor) -> tuple[int, int]:
    """Gives their rows and columns."""
    require(matrices.dtype is DType.FLOAT32 and matrices.rank >= 2, "it takes matrices of float32")
    (rows, columns), most = matrices.shape[-2:], LARGEST_ORDER
    problem = f"the GPU takes matrices up to {most}x{most}, not {rows}x{columns}"
    require(max(rows, columns) <= most, problem)
    return rows, columns


def order_of(matrices: Tensor) -> int:
    rows, columns = require_small(matrices)
    require(rows == columns, "the GPU takes square matrices")
    return rows


def _require_fit(matrices: Tensor, sides: Tensor) -> None:
    fits = sides.rank >= 2 and sides.shape[-2] == order_of(matrices)
    require(fits, f"matrices {matrices.shape} do not fit right-hand sides {sides.shape}")
    require(sides.dtype is matrices.dtype, "it takes matrices of one type")


def _factored(builder: Builder, matrices: Tensor, is_cholesky: bool = False) -> Factors:
    order_of(matrices)
    return factor(builder, matrices, is_cholesky)


def _sound(builder: Builder, x: Tensor, factors: Factors, checks: bool, problem: str) -> Tensor:
    """`x`, which has a matrix for each of the factors'. With `checks`, a failure is an error."""
    is_sound = call("equal", factors.failure.unsqueeze(-1).unsqueeze(-1), 0)
    return builder.compute(ensured(builder, x, is_sound, problem), x.dtype) if checks else x


def _pivots(builder: Builder, factors: Factors) -> Tensor:
    return builder.compute(factors.swaps + 1, DType.INT32)


def _info(builder: Builder, factors: Factors) -> Tensor:
    return builder.compute(factors.failure, DType.INT32)


def identity(order: int) -> Expr:
    return as_float(call("equal", Position(order, 0, 2), Position(order, 1, 2)))


def _permutation(destinations: Tensor) -> Expr:
    """The P of A = P L U."""
    return as_float(call("equal", destinations.unsqueeze(-1), Position(destinations.shape[-1])))


def _solve_factored(builder: Builder, triangles: Tensor, sides: Expr) -> Tensor:
    halfway = substitute(builder, triangles, sides, is_upper=False, is_unit=True)
    return substitute(builder, triangles, halfway, is_upper=True)


def _solve(
    builder: Builder, triangles: Tensor, destinations: Tensor, sides: Tensor, is_transposed: bool
) -> Tensor:
    """With A, or with its transpose, given its LU factors."""
    shape = (*broadcast_shapes([triangles.shape[:-2], sides.shape[:-2]]), *sides.shape[-2:])
    *matrix, _, column = positions(shape)
    if is_transposed:
        swapped = [*matrix, cast(destinations.unsqueeze(-1), DType.INT64), column]
        halfway = substitute(builder, triangles.transpose(), sides, is_upper=False)
        result = substitute(builder, triangles.transpose(), halfway, is_upper=True, is_unit=True)
        return builder.compute(builder.take(result, swapped), DType.FLOAT32, shape)
    origins = builder.empty(destinations.shape, DType.INT32)
    *own, row = positions(origins.shape)
    builder.put(origins, [*own, cast(destinations, DType.INT64)], row)
    ordered = builder.take(sides.expand(shape), [*matrix, origins.unsqueeze(-1), column])
    return _solve_factored(builder, triangles, ordered)


@operator("linalg_inv_ex", traits=SENSITIVE)
def inverse(builder: Builder, matrices: Tensor, checks: bool) -> list[Tensor]:
    factors = _factored(builder, matrices)
    order = matrices.shape[-1]
    sides = call("equal", factors.destinations.unsqueeze(-2), Position(order, 0, 2))
    result = _solve_factored(builder, factors.triangles, as_float(sides))
    return [_sound(builder, result, factors, checks, _SINGULAR), _info(builder, factors)]


@operator("_linalg_solve_ex", traits=SENSITIVE)
def solve(builder: Builder, a: Tensor, b: Tensor, is_left: bool, checks: bool) -> list[Tensor]:
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    require(is_left or not is_vector, "a vector must be on the right of its matrix")
    sides = b.unsqueeze(-1) if is_vector else b if is_left else b.transpose()
    _require_fit(a, sides)
    factors = _factored(builder, a)
    x = _solve(builder, factors.triangles, factors.destinations, sides, not is_left)
    x = _sound(builder, x, factors, checks, _SINGULAR)
    x = x.select(-1, 0) if is_vector else x if is_left else x.transpose()
    return [x, factors.triangles, _pivots(builder, factors), _info(builder, factors)]


def _over_diagonal(builder: Builder, value: Expr, reduction: Reduction) -> Tensor:
    return reduce(builder, value, [len(value.shape) - 1], reduction).select(-1, 0)


@operator("_linalg_det", traits=SENSITIVE)
def determinant(builder: Builder, matrices: Tensor) -> list[Tensor]:
    factors = _factored(builder, matrices)
    pivots = diagonal(builder, factors.triangles, 0, -2, -1)
    value = math.prod(
        (pivots.select(-1, at) for at in range(pivots.shape[-1])), start=as_expr(factors.parity)
    )
    return [builder.compute(value, DType.FLOAT32), factors.triangles, _pivots(builder, factors)]


@operator("_linalg_slogdet", traits=SENSITIVE)
def log_determinant(builder: Builder, matrices: Tensor) -> list[Tensor]:
    factors = _factored(builder, matrices)
    pivots = diagonal(builder, factors.triangles, 0, -2, -1)
    sign = _over_diagonal(builder, call("sign", pivots), Reduction.PRODUCT) * factors.parity
    size = _over_diagonal(builder, call("log", call("abs", pivots)), Reduction.SUM)
    size = builder.compute(where(factors.failure > 0, -math.inf, size), DType.FLOAT32)
    return [
        builder.compute(sign, DType.FLOAT32),
        size,
        factors.triangles,
        _pivots(builder, factors),
    ]


@operator("linalg_lu_factor_ex", traits=SENSITIVE)
def lu_factor(builder: Builder, matrices: Tensor, pivots: bool, checks: bool) -> list[Tensor]:
    require(pivots, "it always pivots")
    factors = _factored(builder, matrices)
    triangles = _sound(builder, factors.triangles, factors, checks, _SINGULAR)
    return [triangles, _pivots(builder, factors), _info(builder, factors)]


def _unpacked(builder: Builder, triangles: Tensor, destinations: Tensor) -> list[Tensor]:
    order = triangles.shape[-1]
    is_below = Position(order, 0, 2) > Position(order, 1, 2)
    lower, upper = where(is_below, triangles, identity(order)), where(is_below, 0.0, triangles)
    return [builder.compute(x, DType.FLOAT32) for x in (_permutation(destinations), lower, upper)]


@operator("linalg_lu", traits=SENSITIVE)
def lu(builder: Builder, matrices: Tensor, pivots: bool) -> list[Tensor]:
    require(pivots, "it always pivots")
    factors = _factored(builder, matrices)
    return _unpacked(builder, factors.triangles, factors.destinations)


def _destinations(builder: Builder, triangles: Tensor, pivots: Tensor) -> Tensor:
    """Where LAPACK's swaps take each row."""
    order = order_of(triangles)
    require(pivots.shape == triangles.shape[:-1], "it takes a pivot for each row")
    is_valid = (pivots >= 1) & (pivots <= order)
    swaps = builder.checked(pivots - 1, is_valid, "a pivot is not the number of a row")
    swaps = builder.compute(swaps, DType.INT32)
    place: Expr = Position(order)
    for step in range(order):
        other = swaps.narrow(-1, step, 1)
        moved = where(call("equal", place, other), step, place)
        place = where(call("equal", place, step), other, moved)
    return builder.compute(place, DType.INT32, pivots.shape)


@operator("lu_unpack", traits=Trait.GROWS)
def lu_unpack(
    builder: Builder, triangles: Tensor, pivots: Tensor, wants_data: bool, wants_pivots: bool
) -> list[Tensor]:
    results = _unpacked(builder, triangles, _destinations(builder, triangles, pivots))
    wanted = wants_pivots, wants_data, wants_data
    return [x if wants else builder.empty((0,), x.dtype) for x, wants in zip(results, wanted)]


@operator("linalg_lu_solve", traits=SENSITIVE)
def lu_solve(
    builder: Builder, triangles: Tensor, pivots: Tensor, b: Tensor, is_left: bool, is_adjoint: bool
) -> Tensor:
    sides = b if is_left else b.transpose()
    _require_fit(triangles, sides)
    destinations = _destinations(builder, triangles, pivots)
    x = _solve(builder, triangles, destinations, sides, is_left == is_adjoint)
    return x if is_left else x.transpose()


@operator("linalg_cholesky_ex", traits=SENSITIVE)
def cholesky(builder: Builder, matrices: Tensor, is_upper: bool, checks: bool) -> list[Tensor]:
    factors = _factored(builder, matrices.transpose() if is_upper else matrices, is_cholesky=True)
    lower = _sound(builder, factors.triangles, factors, checks, _NOT_POSITIVE)
    return [lower.transpose() if is_upper else lower, _info(builder, factors)]


@operator("cholesky", traits=SENSITIVE)
def checked_cholesky(builder: Builder, matrices: Tensor, is_upper: bool) -> Tensor:
    return cholesky(builder, matrices, is_upper, checks=True)[0]


def _solve_with_root(builder: Builder, root: Tensor, sides: Expr, is_upper: bool) -> Tensor:
    lower = root.transpose() if is_upper else root
    halfway = substitute(builder, lower, sides, is_upper=False)
    return substitute(builder, lower.transpose(), halfway, is_upper=True)


@operator("cholesky_solve", traits=SENSITIVE)
def cholesky_solve(builder: Builder, sides: Tensor, root: Tensor, is_upper: bool) -> Tensor:
    _require_fit(root, sides)
    return _solve_with_root(builder, root, sides, is_upper)


@operator("cholesky_inverse", traits=SENSITIVE)
def cholesky_inverse(builder: Builder, root: Tensor, is_upper: bool) -> Tensor:
    ones = identity(order_of(root))
    is_regular = call("not_equal", diagonal(builder, root, 0, -2, -1).unsqueeze(-1), 0)
    sides = ensured(builder, ones, is_regular, _SINGULAR)
    return _solve_with_root(builder, root, sides, is_upper)


@operator("linalg_solve_triangular", traits=SENSITIVE)
def solve_triangular(
    builder: Builder, a: Tensor, b: Tensor, is_upper: bool, is_left: bool, is_unit: bool
) -> Tensor:
    if not is_left:
        x = solve_triangular(builder, a.transpose(), b.transpose(), not is_upper, True, is_unit)
        return x.transpose()
    _require_fit(a, b)
    return substitute(builder, a, b, is_upper, is_unit)


@operator("triangular_solve", traits=SENSITIVE)
def triangular_solve(
    builder: Builder, b: Tensor, a: Tensor, is_upper: bool, is_transposed: bool, is_unit: bool
) -> list[Tensor]:
    triangles = a.transpose() if is_transposed else a
    x = solve_triangular(builder, triangles, b, is_upper != is_transposed, True, is_unit)
    return [x, a.expand((*x.shape[:-2], *a.shape[-2:]))]


@operator("linalg_matrix_exp", traits=SENSITIVE)
def matrix_exp(builder: Builder, matrices: Tensor) -> Tensor:
    """Taylor's series of a fraction of the matrix, squared as often as that was halved."""
    rank, ones = matrices.rank, identity(order_of(matrices))
    sums = reduce(builder, call("abs", matrices), [rank - 2], Reduction.SUM)
    norm = reduce(builder, sums, [rank - 1], Reduction.MAXIMUM)
    is_within = where(norm > 2.0**_MOST_HALVINGS, False, True)
    halvings = call("ceil", call("log2", where(norm > 1, norm, 1.0)))
    halvings = ensured(builder, halvings, is_within, "a matrix is too large for its exponential")
    halvings = builder.compute(halvings, DType.INT32)
    part = builder.compute(call("ldexp", matrices, -halvings), DType.FLOAT32)
    result = builder.compute(ones + part / _TAYLOR_TERMS, DType.FLOAT32)
    for term in reversed(range(1, _TAYLOR_TERMS)):
        result = builder.compute(ones + product(builder, part, result) / term, DType.FLOAT32)
    for done in range(_MOST_HALVINGS):
        squared = where(done < halvings, product(builder, result, result), result)
        result = builder.compute(squared, DType.FLOAT32)
    return result
