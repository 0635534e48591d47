"""For convolutions that add up a filter's taps ahead of time, and may store the sums as float16."""

from __future__ import annotations

from vkdelegate.format.dtypes import HALF_MAX, DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, call, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.operands import is_half
from vkdelegate.kernels.rows import Reduction, reduce

_MOST_GROWTH = 4.0  # of a sum over the filter's largest tap
_LARGEST_SAFE_TAP = HALF_MAX / _MOST_GROWTH


def headroom(builder: Builder, filters: Tensor) -> Tensor | None:
    """What each filter's sums must be divided by to stay finite, or None if they keep float32.

    It is 1 for all but huge filters, since small weights would lose digits.
    """
    may_overflow = builder.context.half or is_half(filters)
    return builder.prepacked(_divisors, filters) if may_overflow else None


def shrunk(sums: Expr, divisors: Tensor | None, inner: int) -> Expr:
    """`inner` dimensions of `sums` follow that of the filters."""
    if divisors is None:
        return sums
    return sums / divisors.unflatten(0, (divisors.numel, *[1] * inner))


def restored(results: Expr, divisors: Tensor | None) -> Expr:
    """Their last dimension is that of the filters."""
    return results if divisors is None else results * divisors


def _divisors(builder: Builder, filters: Tensor) -> Tensor:
    peaks = reduce(builder, call("abs", filters), range(1, filters.rank), Reduction.MAXIMUM)
    is_huge = builder.reshape(peaks, filters.shape[:1]) > _LARGEST_SAFE_TAP
    return builder.compute(where(is_huge, _MOST_GROWTH, 1.0), DType.FLOAT32)
