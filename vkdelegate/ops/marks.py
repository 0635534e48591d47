"""Where the elements that are not zero lie."""

from __future__ import annotations

from typing import NamedTuple

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, as_expr, call, where
from vkdelegate.ir.tensor import Tensor, dense_strides
from vkdelegate.ir.unread import Size, Span, Unread, operand
from vkdelegate.kernels.rows import Reduction
from vkdelegate.kernels.scan import scan
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


class Marks(NamedTuple):
    places: Tensor  # all flat positions, with those of the nonzeros first and in order
    totals: Tensor  # how many nonzeros there are up to each element, itself included
    found: Size


def marks_of(builder: Builder, x: Tensor) -> Marks:
    """All that one mask selects has the very same count, which so needs no comparing."""
    return builder.once((marks_of, x.identity), lambda: _find_marks(builder, x))


def _find_marks(builder: Builder, x: Tensor) -> Marks:
    if not x.numel:
        return Marks(builder.empty((0,), DType.INT32), builder.empty(x.shape, DType.INT64), 0)
    marks = builder.reshape(as_tensor(builder, x, DType.BOOL), (x.numel,))
    totals, at = scan(builder, marks, 0, Reduction.SUM), Position(x.numel)
    places = builder.empty((x.numel,), DType.INT32)
    # The others fill in from the end, so that every place is written once.
    builder.put(places, [where(marks, totals - 1, x.numel - 1 - (at - totals))], at)
    count = Unread(totals.select(0, -1), Span(0, x.numel))
    return Marks(places, builder.reshape(totals, x.shape), count)


@operator("nonzero_static", traits=Trait.TAKES_SIZES | Trait.MAGNIFIES)
def nonzero_static(builder: Builder, x: Tensor, size: int, fill: int) -> Tensor:
    require(isinstance(size, int) and size >= 0, "its size must be a number that is not negative")
    places, _, count = marks_of(builder, x)
    row, dim = Position(size, 0, 2), Position(x.rank, 1, 2)
    place = builder.take(places, [call("minimum", row, max(x.numel - 1, 0))])
    index: Expr = as_expr(0)
    for each, (length, stride) in enumerate(zip(x.shape, dense_strides(x.shape), strict=True)):
        along = place // stride if stride > 1 else place
        index = where(call("equal", dim, each), along % max(length, 1), index) if each else along
    return builder.compute(
        where(row < operand(count), index, fill), DType.INT64, (size, x.rank), (0, 1)
    )
