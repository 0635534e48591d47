"""Where the elements that are not zero lie."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, as_expr, call, where
from vkdelegate.ir.tensor import Tensor, dense_strides
from vkdelegate.kernels.rows import Reduction
from vkdelegate.kernels.scan import scan
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


def marked_first(builder: Builder, x: Tensor) -> tuple[Tensor, Tensor]:
    """All flat positions in `x`, with those of its nonzeros first and in order, and their count."""
    if not x.numel:
        return builder.empty((0,), DType.INT32), builder.compute(0, DType.INT64)
    marks = builder.reshape(as_tensor(builder, x, DType.BOOL), (x.numel,))
    totals, at = scan(builder, marks, 0, Reduction.SUM), Position(x.numel)
    places = builder.empty((x.numel,), DType.INT32)
    # The others fill in from the end, so that every place is written once.
    builder.put(places, [where(marks, totals - 1, x.numel - 1 - (at - totals))], at)
    return places, totals.select(0, -1)


@operator("nonzero_static", traits=Trait.TAKES_SIZES | Trait.MAGNIFIES)
def nonzero_static(builder: Builder, x: Tensor, size: int, fill: int) -> Tensor:
    require(isinstance(size, int) and size >= 0, "its size must be a number that is not negative")
    places, count = marked_first(builder, x)
    row, dim = Position(size, 0, 2), Position(x.rank, 1, 2)
    place = builder.take(places, [call("minimum", row, max(x.numel - 1, 0))])
    index: Expr = as_expr(0)
    for each, (length, stride) in enumerate(zip(x.shape, dense_strides(x.shape), strict=True)):
        along = place // stride if stride > 1 else place
        index = where(call("equal", dim, each), along % length, index) if each else along
    return builder.compute(where(row < count, index, fill), DType.INT64, (size, x.rank), (0, 1))
