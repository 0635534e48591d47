"""Counts of the values that fall into each of several bins."""

from __future__ import annotations

import math

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, as_float, call, cast, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.kernels.sort import argsort, pick
from vkdelegate.ops.arguments import ensured, require
from vkdelegate.ops.arithmetic import quotient
from vkdelegate.ops.searching import count_before
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_MOST_COMPARED_BINS = 512  # beyond these, sorting costs less than comparing each value with each


def _counts(builder: Builder, chosen: Expr, bins: int) -> Expr:
    """How often each bin is chosen in a vector. -1 chooses none."""
    keys = builder.compute(chosen, DType.INT32)
    if bins <= _MOST_COMPARED_BINS:
        matches = call("equal", keys, Position(bins, 0, 2))
        return reduce(builder, matches, [1], Reduction.SUM).select(1, 0)
    in_order = pick(builder, keys, argsort(builder, keys, keys.numel, False))
    before = count_before(builder, in_order, Position(bins + 1), with_equal=False)
    ends = builder.compute(before, DType.INT32, (bins + 1,))
    return ends.narrow(0, 1, bins) - ends.narrow(0, 0, bins)


def _range_of(builder: Builder, x: Tensor) -> tuple[Tensor, Tensor]:
    low, high = (
        reduce(builder, as_float(x), [0], each) for each in (Reduction.MINIMUM, Reduction.MAXIMUM)
    )
    is_finite = (low > -math.inf) & (high < math.inf)
    low = builder.compute(ensured(builder, low, is_finite, "a range is not finite"), DType.FLOAT32)
    return low, high


@operator("histc", traits=Trait.GROWS | Trait.MAGNIFIES)
def histc(builder: Builder, x: Tensor, bins: int, start: float, end: float) -> Tensor:
    """With equal ends, the range is that of the values."""
    require(x.dtype is not DType.BOOL and bins > 0, "it counts numbers into one bin or more")
    require(start <= end and math.isfinite(end - start), f"[{start}, {end}] is no finite range")
    if not x.numel:
        return builder.compute(0, x.dtype, (bins,))
    x = builder.reshape(x, (x.numel,))
    low, high = _range_of(builder, x) if start == end else map(as_float, (start, end))
    width = high - low if start == end else as_float(end - start)
    place = cast(quotient((x - low) * float(bins), width), DType.INT32)
    place = where(width > 0, call("minimum", place, bins - 1), bins // 2)
    chosen = where((x >= low) & (x <= high), place, -1)
    return builder.compute(_counts(builder, chosen, bins), x.dtype)
