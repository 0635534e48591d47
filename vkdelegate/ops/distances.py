"""Distances between the rows of matrices."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, call, cast
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.promotion import result_type
from vkdelegate.ops.reductions import vector_norm
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


def _lengths(builder: Builder, vectors: Expr, order: float, dtype: DType) -> Tensor:
    require(dtype.is_float and order >= 0, "it takes floats, and an order that is not negative")
    norms = vector_norm(builder, vectors, [len(vectors.shape) - 1], order)
    return as_tensor(builder, norms, dtype).select(-1, 0)


@operator("dist", traits=Trait.GROWS | Trait.REDUCES)
def apart(builder: Builder, a: Tensor, b: Tensor, order: float) -> Tensor:
    dtype = result_type(a, b)
    require(dtype.is_float, "it takes floats")
    gaps = builder.compute(a - b, dtype).unsqueeze(0)
    length = vector_norm(builder, gaps, range(gaps.rank), order)
    return builder.reshape(as_tensor(builder, length, dtype), ())


@operator("_cdist_forward", traits=Trait.GROWS | Trait.REDUCES)
def between(builder: Builder, a: Tensor, b: Tensor, order: float, method: int | None) -> Tensor:
    require(min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-1], "it takes rows of one length")
    return _lengths(builder, a.unsqueeze(-2) - b.unsqueeze(-3), order, a.dtype)


@operator("_pdist_forward", traits=Trait.GROWS | Trait.REDUCES)
def within(builder: Builder, x: Tensor, order: float) -> Tensor:
    require(x.rank == 2, "it takes a matrix")
    rows, columns = x.shape
    pairs = rows * (rows - 1) // 2
    # Counted from the last, the pairs form lines of 1, 2, 3 and so on, one for each first row.
    from_last = pairs - 1 - Position(pairs, 0, 2)
    guess = cast(call("sqrt", from_last * 2), DType.INT64)
    line = guess - (guess * (guess + 1) > from_last * 2)
    first, second = (
        builder.take(x, [builder.compute(row, DType.INT32), Position(columns, 1, 2)])
        for row in (rows - 2 - line, rows - 1 - from_last + line * (line + 1) // 2)
    )
    return _lengths(builder, first - second, order, x.dtype)
