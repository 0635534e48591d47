"""Reductions over any set of dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, as_float, call, cast, where
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.kernels.rows import Reduction, find, reduce
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.arithmetic import power, quotient
from vkdelegate.ops.promotion import accumulating, floating
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

Dims: TypeAlias = "int | Sequence[int] | None"

_TOTAL = Trait.REDUCES | Trait.GROWS


class Over:
    """The dimensions that one call reduces. Naming none means all."""

    def __init__(self, builder: Builder, x: Tensor, dims: Dims, keep: bool) -> None:
        named = [dims] if isinstance(dims, int) else dims or range(x.rank)
        chosen = {wrap_dim(dim, x.rank) for dim in named}
        require(len(chosen) == len(named), f"{dims} names a dimension twice")
        self.builder = builder
        self.dims = [dim for dim in x.order if dim in chosen]  # so that rows follow the memory
        self.count = math.prod(x.shape[dim] for dim in self.dims)
        self.shape = [
            1 if dim in chosen else size
            for dim, size in enumerate(x.shape)
            if keep or dim not in chosen
        ]

    def reduce(self, value: Expr, reduction: Reduction = Reduction.SUM) -> Expr:
        self._require_identity(reduction)
        return value if self.count == 1 else reduce(self.builder, value, self.dims, reduction)

    def mean(self, value: Expr) -> Expr:
        return call("true_divide", self.reduce(as_float(value)), self.count)

    def find(self, value: Expr, reduction: Reduction) -> Tensor:
        self._require_identity(reduction)
        if self.count == 1:
            return self.builder.compute(0, DType.INT64, value.shape)
        return find(self.builder, value, sorted(self.dims), reduction)

    def result(self, value: Expr, dtype: DType) -> Tensor:
        return self.builder.reshape(as_tensor(self.builder, value, dtype), self.shape)

    def _require_identity(self, reduction: Reduction) -> None:
        has_identity = reduction in (Reduction.SUM, Reduction.PRODUCT)
        require(self.count or has_identity, "an empty dimension has no extreme")


def _register_accumulation(reduction: Reduction, name: str, overload: str) -> None:
    @operator(f"{name}.{overload}", traits=_TOTAL)
    def along(builder: Builder, x: Tensor, dims: Dims, keep: bool, dtype: DType | None) -> Tensor:
        over, dtype = Over(builder, x, dims, keep), accumulating(x.dtype, dtype)
        return over.result(over.reduce(cast(x, dtype), reduction), dtype)

    @operator(name, traits=_TOTAL)
    def of_all(builder: Builder, x: Tensor, dtype: DType | None) -> Tensor:
        return along(builder, x, None, False, dtype)


_register_accumulation(Reduction.SUM, "sum", "dim_IntList")
_register_accumulation(Reduction.PRODUCT, "prod", "dim_int")


@operator("mean.dim", traits=Trait.REDUCES)
def mean(builder: Builder, x: Tensor, dims: Dims, keep: bool, dtype: DType | None) -> Tensor:
    over, dtype = Over(builder, x, dims, keep), x.dtype if dtype is None else dtype
    require(dtype.is_float, "a mean is a float")
    return over.result(over.mean(x), dtype)


@operator("mean", traits=Trait.REDUCES)
def mean_of_all(builder: Builder, x: Tensor, dtype: DType | None) -> Tensor:
    return mean(builder, x, None, False, dtype)


def _register_extreme(reduction: Reduction, name: str) -> None:
    @operator(name, f"a{name}")
    def value(builder: Builder, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
        over = Over(builder, x, dims, keep)
        return over.result(over.reduce(x, reduction), x.dtype)

    @operator(f"arg{name}")
    def index(builder: Builder, x: Tensor, dim: int | None, keep: bool) -> Tensor:
        over = Over(builder, x, dim, keep)
        return over.result(over.find(x, reduction), DType.INT64)

    @operator(f"{name}.dim")
    def both(builder: Builder, x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
        return value(builder, x, dim, keep), index(builder, x, dim, keep)


_register_extreme(Reduction.MAXIMUM, "max")
_register_extreme(Reduction.MINIMUM, "min")


def _register_quantifier(name: str, deciding: str, verdict: str) -> None:
    """It counts the elements that are `deciding` to 0, and asks if that count is `verdict` to 0."""

    @operator(name, f"{name}.dim", f"{name}.dims")
    def lower(builder: Builder, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
        dtype = DType.UINT8 if x.dtype is DType.UINT8 else DType.BOOL
        if dims is not None and not isinstance(dims, int) and not dims:  # here none means none
            return as_tensor(builder, cast(x, DType.BOOL), dtype)
        over = Over(builder, x, dims, keep)
        # Floats are read four at a time, and a sum of ones never rounds to 0.
        return over.result(call(verdict, over.reduce(as_float(call(deciding, x, 0))), 0), dtype)


_register_quantifier("any", "not_equal", "not_equal")
_register_quantifier("all", "equal", "equal")


def _register_spread(name: str, is_root: bool) -> None:
    @operator(f"{name}_mean.correction", traits=_TOTAL)
    def with_mean(
        builder: Builder, x: Tensor, dims: Dims, correction: float | None, keep: bool
    ) -> tuple[Tensor, Tensor]:
        require(x.is_float and not isinstance(correction, Tensor), "it takes floats and a number")
        over = Over(builder, x, dims, keep)
        centre = builder.compute(over.mean(x), DType.FLOAT32)
        freedom = max(over.count - (1 if correction is None else correction), 0)
        variance = quotient(over.reduce(power(x - centre, 2)), freedom)
        spread = call("sqrt", variance) if is_root else variance
        return over.result(spread, x.dtype), over.result(centre, x.dtype)

    @operator(f"{name}.correction", traits=_TOTAL)
    def alone(
        builder: Builder, x: Tensor, dims: Dims, correction: float | None, keep: bool
    ) -> Tensor:
        return with_mean(builder, x, dims, correction, keep)[0]

    @operator(f"{name}.dim", traits=_TOTAL)
    def by_bias(builder: Builder, x: Tensor, dims: Dims, unbiased: bool, keep: bool) -> Tensor:
        return alone(builder, x, dims, int(unbiased), keep)


_register_spread("var", is_root=False)
_register_spread("std", is_root=True)


@operator("logsumexp")
def logsumexp(builder: Builder, x: Tensor, dims: Dims, keep: bool) -> Tensor:
    over, value = Over(builder, x, dims, keep), as_float(x)
    largest = over.reduce(value, Reduction.MAXIMUM) if over.count else as_float(0)
    shift = where(call("isinf", largest), 0.0, largest)
    total = over.reduce(call("exp", value - shift))
    return over.result(call("log", total) + shift, floating(x.dtype))


def vector_norm(builder: Builder, value: Expr, dims: Sequence[int], order: float) -> Expr:
    """The dimensions keep size 1."""
    require(not isinstance(order, Tensor), "its order must be a number")
    size = value if order == 2 else call("abs", value)
    if math.isinf(order):
        return reduce(builder, size, dims, Reduction.MAXIMUM if order > 0 else Reduction.MINIMUM)
    if order == 0:
        return reduce(builder, call("not_equal", value, 0), dims, Reduction.SUM)
    return power(reduce(builder, power(size, order), dims, Reduction.SUM), 1 / order)


@operator("linalg_vector_norm", whole=True, traits=_TOTAL)
def norm(
    builder: Builder, x: Tensor, order: float, dims: Dims, keep: bool, dtype: DType | None
) -> Tensor:
    require(x.is_float, "it takes floats")
    over = Over(builder, x, dims, keep)
    return over.result(
        vector_norm(builder, x, over.dims, order), x.dtype if dtype is None else dtype
    )
