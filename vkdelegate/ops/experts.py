"""What a mixture of experts needs: counting each expert's rows, and a product for each group."""

from __future__ import annotations

import math

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.expr import Expr, Position, call, cast, clamp, positions, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.ops.arguments import require
from vkdelegate.ops.arithmetic import quotient
from vkdelegate.ops.matmul import product
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


@operator("histc", traits=Trait.GROWS | Trait.MAGNIFIES)
def histc(builder: Builder, x: Tensor, bins: int, low: float, high: float) -> Tensor:
    require(x.dtype is DType.FLOAT32 and bins > 0, "it counts float32 values into one bin or more")
    require(low < high and math.isfinite(high - low), "it needs a finite range to be given")
    x = builder.reshape(x, (x.numel,))
    place = cast(quotient((x - float(low)) * float(bins), float(high) - float(low)), DType.INT32)
    inside = (x >= float(low)) & (x <= float(high))
    chosen = builder.compute(where(inside, call("minimum", place, bins - 1), -1), DType.INT32)
    counts = reduce(builder, call("equal", chosen, Position(bins, 0, 2)), [1], Reduction.SUM)
    return builder.compute(counts.select(1, 0), x.dtype)


@operator("_grouped_mm", traits=Trait.LAYER | Trait.TAKES_INDICES)
def grouped_mm(
    builder: Builder,
    x: Tensor,
    weights: Tensor,
    ends: Tensor | None,
    bias: Tensor | None,
    dtype: DType | None,
) -> Tensor:
    """The rows up to each of `ends` meet that group's matrix. Rows past the last give zeros."""
    if ends is None or bias is not None or (x.rank, weights.rank) != (2, 3):
        raise UnsupportedError("it takes groups of rows, a matrix for each, and no bias")
    require(ends.shape == weights.shape[:1], "it takes one end for each matrix")
    require(x.is_float and weights.is_float and not ends.is_float, "it multiplies floats")
    require(x.shape[1] == weights.shape[1], f"rows {x.shape} do not fit matrices {weights.shape}")
    groups = reduce(builder, ends <= Position(x.shape[0], 0, 2), [1], Reduction.SUM)
    rows = where(groups < ends.numel, _by_group(builder, x, weights, groups), 0.0)
    return builder.compute(rows, x.dtype if dtype is None else dtype)


def _by_group(builder: Builder, x: Tensor, weights: Tensor, groups: Tensor, first: int = 0) -> Expr:
    """Right for the rows whose groups are in `weights`, which holds those from `first` on."""
    count, length, width = weights.shape
    if count == 1:
        return product(builder, x, weights.select(0, 0))
    if not builder.fits(weights):
        (_, middle), _ = spans = halves(count)
        low, high = (
            _by_group(builder, x, weights.narrow(0, start, size), groups, first + start)
            for start, size in spans
        )
        return where(groups < first + middle, low, high)
    group = clamp(groups.unsqueeze(2) - first, 0, count - 1)
    _, column, term = positions((x.shape[0], width, length))
    terms = x.unsqueeze(1) * builder.take(weights, [group, term, column])
    return reduce(builder, terms, [2], Reduction.SUM).select(2, 0)
