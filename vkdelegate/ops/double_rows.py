"""Calls on float64 that combine many elements: reductions, running totals, products and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import positions
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.kernels.float64 import MAGNITUDE, SIGN, Double, Operation, bits_of
from vkdelegate.ops.arguments import require
from vkdelegate.ops.composite import convert, in_float32
from vkdelegate.ops.double_functions import Real, call, where
from vkdelegate.ops.doubles import scaled
from vkdelegate.ops.reductions import Dims, Over
from vkdelegate.ops.table import apply, for_float64

_SCANNED_AT_ONCE = 16
_REFINEMENTS = 3


class _Rows:
    """A tensor in float64, and the dimensions that a call reduces."""

    def __init__(self, builder: Builder, x: Tensor, dims: Dims, keep: bool = True) -> None:
        self._builder, self._over = builder, Over(builder, x, dims, keep)
        self.x, self.count = Double.of(builder, x), self._over.count

    def total(self, value: Double, operation: Operation = Operation.SUM) -> Double:
        return value.reduce(self._over.dims, operation)

    def extreme(self, value: Double, name: str = "amax") -> Double:
        arguments = value.to(DType.FLOAT64), self._over.dims, True
        return value.like(apply(self._builder, f"aten.{name}", arguments)[0])

    def result(self, value: Double, dtype: DType | None = None) -> Tensor:
        stored = value.to(DType.FLOAT64 if dtype is None else dtype)
        return self._builder.reshape(stored, self._over.shape)


def _register_total(name: str, overload: str, operation: Operation) -> None:
    @for_float64(f"{name}.{overload}")
    def along(builder: Builder, x: Tensor, dims: Dims, keep: bool, dtype: DType | None) -> Tensor:
        rows = _Rows(builder, x if dtype is None else convert(builder, x, dtype), dims, keep)
        total = rows.total(rows.x, operation)
        return rows.result(total / rows.count if name == "mean" else total, dtype)

    for_float64(name)(lambda builder, x, dtype: along(builder, x, None, False, dtype))


def _register_running(name: str, operation: Operation) -> None:
    @for_float64(name)
    def lower(builder: Builder, x: Tensor, dim: int, dtype: DType | None) -> Tensor:
        """Each pass multiplies the stretch that an element has taken in."""
        dtype = x.dtype if dtype is None else dtype
        total, dim = Double.of(builder, convert(builder, x, dtype)), wrap_dim(dim, x.rank)
        stretch, nothing = 1, bits_of(1.0 if operation is Operation.PRODUCT else -0.0)
        while x.rank and stretch < x.shape[dim]:
            *at, tap = positions((*x.shape, min(_SCANNED_AT_ONCE, x.shape[dim])))
            before = at[dim] - tap * stretch
            at[dim] = call("maximum", before, 0)
            terms = where(before < 0, nothing, builder.take(total.to(DType.FLOAT64).lanes, at))
            sums = Double(builder, terms).reduce([x.rank], operation).to(DType.FLOAT64)
            total, stretch = total.like(sums.select(-1, 0)), stretch * _SCANNED_AT_ONCE
        return total.to(dtype)


def _register_spread(name: str) -> None:
    @for_float64(f"{name}_mean.correction")
    def with_mean(
        builder: Builder, x: Tensor, dims: Dims, correction: float | None, keep: bool
    ) -> tuple[Tensor, Tensor]:
        rows = _Rows(builder, x, dims, keep)
        centre = rows.total(rows.x) / rows.count
        offset, freedom = rows.x - centre, rows.count - (1 if correction is None else correction)
        variance = rows.total(offset * offset) / max(freedom, 0)
        spread = call("sqrt", variance) if name == "std" else variance
        return rows.result(spread), rows.result(centre)

    for_float64(f"{name}.correction", f"{name}.dim")(lambda *arguments: with_mean(*arguments)[0])


def _register_ordering(name: str, nan_key: int) -> None:
    @for_float64(name)
    def lower(builder: Builder, *arguments: Any) -> list[Tensor]:
        """It orders integers that compare alike, and makes values of them again."""

        def keys(x: Any) -> Tensor:
            value = Double.of(builder, x)
            return builder.compute(where(value.is_nan, nan_key, value.key), DType.INT64)

        searches = name.startswith(("searchsorted", "bucketize"))
        given = [*map(keys, arguments[: 1 + searches]), *arguments[1 + searches :]]
        results = apply(builder, f"aten.{name}", given)
        if not searches and not name.startswith("arg"):
            bits = where(results[0] < 0, -results[0] | SIGN, results[0])
            results[0] = Double(builder, bits).to(DType.FLOAT64)
        return results


_register_total("sum", "dim_IntList", Operation.SUM)
_register_total("mean", "dim", Operation.SUM)
_register_total("prod", "dim_int", Operation.PRODUCT)
_register_running("cumsum", Operation.SUM)
_register_running("cumprod", Operation.PRODUCT)
_register_spread("var")
_register_spread("std")
for _name in ("min", "amin", "argmin", "min.dim", "cummin"):
    _register_ordering(_name, -MAGNITUDE)
for _name in ("max", "amax", "argmax", "max.dim", "cummax", "sort", "sort.stable", "topk"):
    _register_ordering(_name, MAGNITUDE)
for _name in ("searchsorted.Tensor", "searchsorted.Scalar", "bucketize.Tensor", "bucketize.Scalar"):
    _register_ordering(_name, MAGNITUDE)
_register_ordering("kthvalue", MAGNITUDE)


@for_float64("linalg_vector_norm")
def norm(
    builder: Builder, x: Tensor, order: float, dims: Dims, keep: bool, dtype: DType | None
) -> Tensor:
    rows = _Rows(builder, x, dims, keep)
    size = call("abs", rows.x)
    if math.isinf(order):
        return rows.result(rows.extreme(size, "amax" if order > 0 else "amin"))
    if order == 0:
        return rows.result(rows.total(size.like(call("not_equal", size, 0))))
    return rows.result(call("pow", rows.total(call("pow", size, order)), 1 / order))


@for_float64("_softmax")
def softmax(builder: Builder, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    rows = _Rows(builder, x, dim)
    weights: Double = call("exp", rows.x - rows.extreme(rows.x))
    return (weights / rows.total(weights)).to(DType.FLOAT64)


@for_float64("_log_softmax")
def log_softmax(builder: Builder, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    rows = _Rows(builder, x, dim)
    shifted = rows.x - rows.extreme(rows.x)
    total: Double = call("log", rows.total(call("exp", shifted)))
    return (shifted - total).to(DType.FLOAT64)


@for_float64("native_layer_norm")
def layer_norm(
    builder: Builder,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> list[Tensor]:
    rows = _Rows(builder, x, range(-len(shape), 0))
    centre = rows.total(rows.x) / rows.count
    offset = rows.x - centre
    factor: Real = call("rsqrt", rows.total(offset * offset) / rows.count + epsilon)
    value = offset * factor if weight is None else offset * factor * weight
    return [x.to(DType.FLOAT64) for x in (value if bias is None else value + bias, centre, factor)]


@for_float64("rms_norm")
def rms_norm(
    builder: Builder, x: Tensor, shape: Sequence[int], weight: Tensor | None, epsilon: float | None
) -> Tensor:
    rows = _Rows(builder, x, range(-len(shape), 0))
    square = rows.total(rows.x * rows.x) / rows.count + (2.0**-52 if epsilon is None else epsilon)
    value: Double = rows.x * call("rsqrt", square)
    return (value if weight is None else value * weight).to(DType.FLOAT64)


def _product(builder: Builder, a: Tensor, b: Tensor) -> Double:
    require(a.rank and b.rank and a.dtype is b.dtype, "it takes factors of one type")
    if b.rank > 1:
        a, b = (a.unsqueeze(-2), b.transpose().unsqueeze(-3)) if a.rank > 1 else (a, b.transpose())
    require(a.shape[-1] == b.shape[-1], "the factors' inner sizes differ")
    return Double.of(builder, a).dot(Double.of(builder, b))


@for_float64("mm", "bmm", "mv", "dot", "matmul")
def matmul(builder: Builder, a: Tensor, b: Tensor) -> Tensor:
    return _product(builder, a, b).to(DType.FLOAT64)


@for_float64("linear")
def linear(builder: Builder, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = _product(builder, x, weight.transpose(0, -1))
    return (product if bias is None else product + bias).to(DType.FLOAT64)


@for_float64("addmm", "baddbmm", "addmv")
def addmm(
    builder: Builder, bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float
) -> Tensor:
    product: Double = scaled(_product(builder, a, b), alpha)
    return (product + scaled(product.like(bias), beta) if beta else product).to(DType.FLOAT64)


@for_float64("linalg_inv_ex")
def inverse(builder: Builder, matrices: Tensor, checks: bool) -> list[Tensor]:
    """Newton's steps refine float32's inverse, as long as that has a digit right."""
    estimate, info = in_float32(builder, "aten.linalg_inv_ex", (matrices, checks))
    for _ in range(_REFINEMENTS):
        again = _product(builder, estimate, matmul(builder, matrices, estimate))
        estimate = (again.like(estimate) * 2 - again).to(DType.FLOAT64)
    return [estimate, info]


@for_float64("_linalg_solve_ex")
def solve(builder: Builder, a: Tensor, b: Tensor, is_left: bool, checks: bool) -> list[Tensor]:
    """Float32's solution is refined in the same way, by solving for what it leaves over."""
    x, *others = in_float32(builder, "aten._linalg_solve_ex", (a, b, is_left, checks))
    for _ in range(_REFINEMENTS):
        if b.rank == 1 or b.shape == a.shape[:-1]:
            reached = Double.of(builder, a).dot(Double.of(builder, x.unsqueeze(-2)))
        else:
            reached = _product(builder, a, x) if is_left else _product(builder, x, a)
        left_over = (-reached + b).to(DType.FLOAT64)
        step = in_float32(builder, "aten._linalg_solve_ex", (a, left_over, is_left, False))[0]
        x = (reached.like(x) + step).to(DType.FLOAT64)
    return [x, *others]
