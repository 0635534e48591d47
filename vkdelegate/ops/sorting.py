"""Sorting, and picking by rank. Equal elements always keep their order."""

from __future__ import annotations

import math

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import call, positions, where
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.kernels.rows import Reduction, find, reduce
from vkdelegate.kernels.scan import scan
from vkdelegate.kernels.sort import argsort, pick
from vkdelegate.ops.arguments import require
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_Picked = tuple[Tensor, Tensor]  # values and their indices


def _as_rows(x: Tensor, dim: int) -> Tensor:
    return x.move(dim, -1) if x.rank else x.unsqueeze(dim)


def _picked(builder: Builder, x: Tensor, dim: int, columns: Tensor, keep: bool = True) -> _Picked:
    values, indices = (
        each.move(-1, dim) if keep and x.rank else each.select(-1, 0)
        for each in (pick(builder, _as_rows(x, dim), columns), columns)
    )
    return values, indices


@operator("topk", traits=Trait.TAKES_SIZES)
def topk(
    builder: Builder, x: Tensor, k: int, dim: int, largest: bool, in_order: bool = True
) -> _Picked:
    rows = _as_rows(x, dim)
    require(0 <= k <= rows.shape[-1], f"there are no {k} elements among {rows.shape[-1]}")
    return _picked(builder, x, dim, argsort(builder, rows, k if x.rank else 1, largest))


@operator("sort")
def sort(builder: Builder, x: Tensor, dim: int, descending: bool) -> _Picked:
    return topk(builder, x, _as_rows(x, dim).shape[-1], dim, descending)


@operator("sort.stable")
def stable_sort(builder: Builder, x: Tensor, stable: object, dim: int, descending: bool) -> _Picked:
    return sort(builder, x, dim, descending)


@operator("kthvalue", traits=Trait.TAKES_SIZES)
def kth_value(builder: Builder, x: Tensor, k: int, dim: int, keep: bool) -> _Picked:
    rows = _as_rows(x, dim)
    require(1 <= k <= rows.shape[-1], f"there is no element {k} among {rows.shape[-1]}")
    return _picked(builder, x, dim, argsort(builder, rows, k, False).narrow(-1, k - 1, 1), keep)


@operator("mode", traits=Trait.MAGNIFIES)
def mode(builder: Builder, x: Tensor, dim: int, keep: bool) -> _Picked:
    """The least of the commonest values, and the last place that it has."""
    rows = _as_rows(x, dim)
    require(rows.shape[-1], "an empty dimension has no mode")
    order = argsort(builder, rows, rows.shape[-1], False)
    values, (*row, at) = pick(builder, rows, order), positions(rows.shape)
    repeats = call("equal", values, builder.take(values, [*row, call("maximum", at - 1, 0)]))
    starts = builder.compute(where(repeats, 0, at), DType.INT64)
    lengths = at - scan(builder, starts, len(row), Reduction.MAXIMUM)
    end = find(builder, lengths, [len(row)], Reduction.MAXIMUM)
    return _picked(builder, x, dim, pick(builder, order, end), keep)


def _register_median(name: str, ignores_nan: bool) -> None:
    @operator(f"{name}.dim")
    def along(builder: Builder, x: Tensor, dim: int, keep: bool) -> _Picked:
        rows = _as_rows(x, wrap_dim(dim, x.rank))
        length = rows.shape[-1]
        require(length, "an empty dimension has no median")
        if not x.is_float:
            return kth_value(builder, x, (length + 1) // 2, dim, keep)
        # NaN sorts last, so the count of numbers is also the rank of the first NaN.
        numbers = reduce(builder, call("equal", rows, rows), [rows.rank - 1], Reduction.SUM)
        middle = call("maximum", numbers - 1, 0) // 2
        rank = middle if ignores_nan else where(numbers < length, numbers, middle)
        column = pick(builder, argsort(builder, rows, length, False), rank)
        return _picked(builder, x, dim, column, keep)

    @operator(name)
    def of_all(builder: Builder, x: Tensor) -> Tensor:
        if not x.numel:
            return builder.compute(math.nan, x.dtype)
        return along(builder, builder.reshape(x.permute(x.order), (x.numel,)), 0, False)[0]


_register_median("median", ignores_nan=False)
_register_median("nanmedian", ignores_nan=True)
