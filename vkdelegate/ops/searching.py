"""Binary search in sorted tensors."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Operand, as_expr, call, cast, positions, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ops.arguments import require
from vkdelegate.ops.indexing import checked_index
from vkdelegate.ops.promotion import result_type
from vkdelegate.ops.table import operator


def count_before(
    builder: Builder, rows: Tensor, value: Expr, with_equal: bool, dtype: DType = DType.INT64
) -> Expr:
    """How many elements of its sorted row precede each value, when compared as `dtype`."""
    length, value = rows.shape[-1], cast(value, dtype)
    row = positions(rows.shape)[:-1]
    count: Operand = 0
    for bit in reversed(range(length.bit_length())):
        more = as_expr(count + (1 << bit))
        last = cast(builder.take(rows, [*row, call("minimum", more, length) - 1]), dtype)
        # Asked this way round, as in PyTorch, NaN goes last.
        stops = last > value if with_equal else last >= value
        count = where(stops | (more > length), count, more)
    return as_expr(count)


@operator("searchsorted.Tensor", "searchsorted.Scalar", whole=True)
def searchsorted(
    builder: Builder,
    rows: Tensor,
    values: Tensor | float,
    as_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    value = as_expr(values)
    require(
        rows.rank == 1 or (rows.rank and rows.shape[:-1] == value.shape[:-1]),
        "the sorted tensor must be a vector or have a row for each row of values",
    )
    if sorter is not None:
        order = checked_index(builder, sorter, rows.shape[-1]).value
        rows = builder.compute(builder.take(rows, [*positions(rows.shape)[:-1], order]), rows.dtype)
    count = count_before(builder, rows, value, right or side == "right", result_type(rows, values))
    return builder.compute(count, DType.INT32 if as_int32 else DType.INT64, value.shape)


@operator("bucketize.Tensor", "bucketize.Scalar", whole=True)
def bucketize(
    builder: Builder, values: Tensor | float, boundaries: Tensor, as_int32: bool, right: bool
) -> Tensor:
    return searchsorted(builder, boundaries, values, as_int32, right)
