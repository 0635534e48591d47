"""Running sums, products and extremes."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Position, call, positions, where
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.kernels.rows import Reduction
from vkdelegate.kernels.scan import scan
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.arithmetic import logaddexp
from vkdelegate.ops.promotion import accumulating
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


def _running(builder: Builder, x: Tensor, dim: int, reduction: Reduction) -> Tensor:
    dim = wrap_dim(dim, x.rank)
    return as_tensor(builder, scan(builder, x, dim, reduction), x.dtype) if x.rank else x


def _register_total(name: str, reduction: Reduction) -> None:
    @operator(name, traits=Trait.GROWS)
    def lower(builder: Builder, x: Tensor, dim: int, dtype: DType | None) -> Tensor:
        terms = as_tensor(builder, x, accumulating(x.dtype, dtype))
        return _running(builder, terms, dim, reduction)


def _register_extreme(name: str, reduction: Reduction) -> None:
    @operator(name)
    def lower(builder: Builder, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        values, dim = _running(builder, x, dim, reduction), wrap_dim(dim, x.rank)
        # The index is that of the latest element which was the extreme when it came.
        leads = call("equal", x, values) | call("not_equal", x, x)
        position = Position(x.shape[dim], dim, x.rank) if x.rank else 0
        leaders = builder.compute(where(leads, position, 0), DType.INT64)
        return values, _running(builder, leaders, dim, Reduction.MAXIMUM)


@operator("logcumsumexp")
def logcumsumexp(builder: Builder, x: Tensor, dim: int) -> Tensor:
    """Each pass doubles the stretch that an element has summed."""
    require(x.is_float, "it takes floats")
    dim, at = wrap_dim(dim, x.rank), positions(x.shape)
    total, stretch = x, 1
    while x.rank and stretch < x.shape[dim]:
        before = call("maximum", at[dim] - stretch, 0)
        longer = logaddexp(total, builder.take(total, [*at[:dim], before, *at[dim + 1 :]]))
        total = builder.compute(where(at[dim] < stretch, total, longer), DType.FLOAT32)
        stretch *= 2
    return as_tensor(builder, total, x.dtype)


_register_total("cumsum", Reduction.SUM)
_register_total("cumprod", Reduction.PRODUCT)
_register_extreme("cummax", Reduction.MAXIMUM)
_register_extreme("cummin", Reduction.MINIMUM)
