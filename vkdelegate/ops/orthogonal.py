"""Orthogonal factors of small matrices: QR, singular values, and a symmetric one's eigenvalues.

Singular vectors and eigenvectors are not unique, so their signs may differ from LAPACK's.
"""

from __future__ import annotations

import math

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, call, positions, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.factors import reflect, rotate
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.kernels.sort import argsort, pick
from vkdelegate.ops.arguments import ensured, require
from vkdelegate.ops.arithmetic import quotient
from vkdelegate.ops.linear_algebra import SENSITIVE, identity, order_of, require_small
from vkdelegate.ops.table import operator
from vkdelegate.ops.views import diagonal


def _nothing(builder: Builder) -> Tensor:
    """What stands for a result that was not asked for."""
    return builder.empty((0,), DType.FLOAT32)


@operator("linalg_qr", traits=SENSITIVE)
def qr(builder: Builder, matrices: Tensor, mode: str) -> list[Tensor]:
    rows, columns = require_small(matrices)
    require(rows and columns, "it takes matrices that are not empty")
    q, r = reflect(builder, matrices)
    kept = rows if mode == "complete" else min(rows, columns)
    return [_nothing(builder) if mode == "r" else q.narrow(-1, 0, kept), r.narrow(-2, 0, kept)]


def _scaled(builder: Builder, matrices: Expr) -> tuple[Tensor, Tensor]:
    """Each matrix over its largest magnitude, and that, shaped [..., 1]."""
    rank = len(matrices.shape)
    require(all(matrices.shape[-2:]), "it takes matrices that are not empty")
    largest = reduce(builder, call("abs", matrices), [rank - 2, rank - 1], Reduction.MAXIMUM)
    is_finite = largest < math.inf
    scaled = where(is_finite & (largest > 0), quotient(matrices, largest), 0.0)
    scaled = ensured(builder, scaled, is_finite, "a matrix holds infinity or NaN")
    return builder.compute(scaled, DType.FLOAT32), largest.select(-1, 0)


def _column_sums(builder: Builder, terms: Expr) -> Tensor:
    return reduce(builder, terms, [len(terms.shape) - 2], Reduction.SUM).select(-2, 0)


def _reordered(builder: Builder, matrices: Tensor, columns: Tensor) -> Tensor:
    where_from = [*positions(matrices.shape)[:-1], columns.unsqueeze(-2)]
    return builder.compute(builder.take(matrices, where_from), DType.FLOAT32, matrices.shape)


@operator("_linalg_svd", traits=SENSITIVE)
def svd(
    builder: Builder, matrices: Tensor, is_full: bool, wants_vectors: bool, driver: str | None
) -> list[Tensor]:
    rows, columns = require_small(matrices)
    if rows < columns:
        v, values, u = svd(builder, matrices.transpose(), is_full, wants_vectors, driver)
        return [u.transpose(), values, v.transpose()] if wants_vectors else [u, values, v]
    scaled, scale = _scaled(builder, matrices)
    rotated, v = rotate(builder, scaled)
    squares = _column_sums(builder, rotated * rotated)
    order = argsort(builder, squares, columns, descending=True)
    values = builder.compute(call("sqrt", pick(builder, squares, order)) * scale, DType.FLOAT32)
    if not wants_vectors:
        return [_nothing(builder), values, _nothing(builder)]
    # Dividing by the values would give no vector for those that are 0.
    q, r = reflect(builder, _reordered(builder, rotated, order))
    is_flipped = diagonal(builder, r, 0, -2, -1).unsqueeze(-2) < 0
    v = _reordered(builder, v, order)
    v = builder.compute(where(is_flipped, -v, v), DType.FLOAT32)
    return [q if is_full else q.narrow(-1, 0, columns), values, v.transpose()]


@operator("_linalg_eigh", traits=SENSITIVE)
def eigh(builder: Builder, matrices: Tensor, triangle: str, wants_vectors: bool) -> list[Tensor]:
    count = order_of(matrices)
    lower = matrices if triangle.upper() == "L" else matrices.transpose()
    is_lower = Position(count, 0, 2) >= Position(count, 1, 2)
    scaled, scale = _scaled(builder, where(is_lower, lower, lower.transpose()))
    # With no eigenvalue below 0, the singular vectors are eigenvectors.
    dims = [scaled.rank - 2, scaled.rank - 1]
    shift = call("sqrt", reduce(builder, scaled * scaled, dims, Reduction.SUM)) * 1.25
    _, vectors = rotate(builder, builder.compute(scaled + identity(count) * shift, DType.FLOAT32))
    images = _column_sums(builder, scaled.unsqueeze(-1) * vectors.unsqueeze(-3))
    values = _column_sums(builder, vectors * images)
    order = argsort(builder, values, count, descending=False)
    return [
        builder.compute(pick(builder, values, order) * scale, DType.FLOAT32),
        _reordered(builder, vectors, order) if wants_vectors else _nothing(builder),
    ]
