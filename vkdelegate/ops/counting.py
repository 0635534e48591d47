"""Distinct values, how often each occurs, and repeats by such counts."""

from __future__ import annotations

from math import prod
from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, call, clamp, where
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.ir.unread import Bounded, NeedsHost, Padded, Size, Unread, cut, operand
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.kernels.scan import scan
from vkdelegate.kernels.sort import argsort, pick
from vkdelegate.ops.arguments import require
from vkdelegate.ops.bounded.indexing import write
from vkdelegate.ops.bounded.numbers import ensure, product
from vkdelegate.ops.bounded.padding import filled, is_inside, resized, room_for, sorting_last
from vkdelegate.ops.bounded.table import only_if, take_unread
from vkdelegate.ops.marks import marks_of
from vkdelegate.ops.scattering import index_put
from vkdelegate.ops.searching import count_before
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_MOST_SORTED_COLUMNS = 256  # each takes a sort

_Distinct = tuple[Bounded, Bounded, Bounded]  # the values, where each went, and their counts


def _distinct_rows(builder: Builder, rows: Padded, sorts: bool) -> _Distinct:
    """Of a matrix, whose columns are not padded."""
    (length, width), size = rows.tensor.shape, rows.sizes[0]
    require(width or not length, "its slices are empty")
    require(not sorts or width <= _MOST_SORTED_COLUMNS, "its slices are too long to sort")
    at, column = Position(length), Position(width)
    order, keys = builder.compute(at, DType.INT64), sorting_last(builder, rows, 0, False)
    for each in reversed(range(width)) if sorts else ():
        by_column = argsort(builder, pick(builder, keys.select(1, each), order), length, False)
        order = pick(builder, order, by_column)

    def rows_at(places: Expr) -> Expr:
        return builder.take(rows.tensor, [pick(builder, order, places).unsqueeze(1), column])

    differs = call("not_equal", rows_at(at), rows_at(call("maximum", at - 1, 0)))
    differences = builder.reshape(reduce(builder, differs, [1], Reduction.SUM), [length])
    is_first = ((differences > 0) | (at < 1)) & (at < operand(size))
    marks = marks_of(builder, builder.compute(is_first, DType.BOOL))
    values = builder.compute(rows_at(marks.places), rows.tensor.dtype, (length, width))
    inverse = builder.empty((length,), DType.INT64)
    builder.put(inverse, [order], marks.totals - 1)
    following = builder.take(marks.places, [call("minimum", at + 1, max(length - 1, 0))])
    ends = where(at + 1 < operand(marks.found), following, operand(size))
    counts = builder.compute(ends - marks.places, DType.INT64)
    return cut(values, [marks.found, width]), cut(inverse, [size]), cut(counts, [marks.found])


def _distinct(builder: Builder, x: Bounded, dim: int | None, sorts: bool) -> _Distinct:
    x = Padded.of(x)
    only_if(x.dims in ([], [0 if dim is None else wrap_dim(dim, x.rank)]))
    if dim is None:
        flat = builder.reshape(x.tensor, [x.tensor.numel, 1])
        rows = Padded.of(cut(flat, [product(builder, x.sizes), 1]))
        values, inverse, counts = map(Padded.of, _distinct_rows(builder, rows, sorts))
        where_to = builder.reshape(resized(builder, inverse.tensor, 0, flat.numel), x.tensor.shape)
        found = cut(values.tensor.select(1, 0), values.sizes[:1])
        return found, cut(where_to, x.sizes), cut(counts.tensor, counts.sizes)
    require(x.rank, "it needs a dimension")
    slices = x.tensor.move(dim, 0)
    flat = builder.reshape(slices, [slices.shape[0], prod(slices.shape[1:])])
    rows = Padded(flat, (x.sizes[dim], flat.shape[1]))
    distinct, *rest = _distinct_rows(builder, rows, sorts)
    values, sizes = Padded.of(distinct), list(x.sizes)
    sizes[dim] = values.sizes[0]
    tensor = builder.reshape(values.tensor, [values.tensor.shape[0], *slices.shape[1:]])
    return cut(tensor.move(0, dim), sizes), rest[0], rest[1]


def _as_asked(builder: Builder, found: _Distinct, inverse: bool, counts: bool) -> _Distinct:
    nothing = builder.empty((0,), DType.INT64)
    return found[0], found[1] if inverse else nothing, found[2] if counts else nothing


@operator("_unique2", traits=Trait.MAGNIFIES)
def unique(builder: Builder, x: Bounded, in_order: bool, *asked: bool) -> _Distinct:
    return _as_asked(builder, _distinct(builder, x, None, sorts=True), *asked)


@operator("unique_dim", traits=Trait.MAGNIFIES)
def unique_slices(builder: Builder, x: Bounded, dim: int, *options: bool) -> _Distinct:
    return _distinct(builder, x, dim, sorts=True)


@operator("unique_consecutive", traits=Trait.MAGNIFIES)
def unique_consecutive(
    builder: Builder, x: Bounded, inverse: bool, counts: bool, dim: int | None
) -> _Distinct:
    found = _distinct(builder, x, dim, sorts=False)
    return _as_asked(builder, found, inverse, counts) if dim is None else found


def _counts(builder: Builder, x: Bounded, problem: str) -> Tensor:
    """A vector of integers that must not be negative. Its padding is zeros."""
    x = Padded.of(x)
    require(x.rank == 1 and not x.tensor.is_float, "it takes a vector of integers")
    counts = filled(builder, x, 0)
    return builder.compute(builder.checked(counts, counts >= 0, problem), DType.INT64)


@operator("fused::repeated_size")
def repeated_size(builder: Builder, repeats: Bounded) -> Tensor:
    counts = _counts(builder, repeats, "repeat_interleave was given a negative count")
    return reduce(builder, counts, [0], Reduction.SUM)


@operator("repeat_interleave.Tensor", traits=Trait.TAKES_SIZES)
def repeat_interleave(builder: Builder, repeats: Bounded, size: Size | None) -> Bounded:
    """Each position, as often as `repeats` says. A rewrite supplies a missing size."""
    counts = _counts(builder, repeats, "repeat_interleave was given a negative count")
    if size is None:
        raise NeedsHost
    length = room_for(builder, size) if isinstance(size, Unread) else size
    ends = scan(builder, counts, 0, Reduction.SUM)
    total = ends.select(0, -1) if ends.numel else 0
    problem = "the counts of repeat_interleave do not add up to its output_size"
    ensure(builder, call("equal", total, operand(size)), problem)
    before = count_before(builder, ends, Position(length), with_equal=True)
    source = clamp(before, 0, max(ends.numel - 1, 0))
    return cut(builder.compute(source, Padded.of(repeats).tensor.dtype, [length]), [size])


@operator("fused::bin_count")
def bin_count(builder: Builder, x: Bounded, least: Size) -> Tensor:
    bins = _counts(builder, x, "bincount was given a negative number")
    ends = where(is_inside(Padded.of(x)), bins + 1, 0)
    needed = reduce(builder, ends, [0], Reduction.MAXIMUM)
    return builder.compute(call("maximum", needed, operand(least)), DType.INT64)


@operator("fused::bincount", traits=Trait.GROWS)
def count_into_bins(builder: Builder, x: Bounded, weights: Bounded | None, size: Size) -> Bounded:
    bins = cut(_counts(builder, x, "bincount was given a negative number"), Padded.of(x).sizes)
    dtype = DType.INT64 if weights is None else Padded.of(weights).tensor.dtype
    length = room_for(builder, size) if isinstance(size, Unread) else size
    zeros = cut(builder.compute(0, dtype, [length]), [size])
    if not length:
        return zeros

    def add(target: Tensor, at: Any, values: Tensor) -> Tensor:
        return index_put(builder, target, at, values, accumulate=True)

    return write(
        builder, add, zeros, [bins], builder.compute(1, dtype) if weights is None else weights
    )


@operator("bincount", traits=Trait.GROWS | Trait.TAKES_SIZES)
def bincount(builder: Builder, x: Tensor, weights: Tensor | None, least: int) -> Bounded:
    """A rewrite makes the two calls above of it, between which the host may read the size."""
    require(weights is None or weights.dtype is DType.FLOAT32, "its result would be float64")
    bin_count(builder, x, least)
    raise NeedsHost


take_unread("_unique2", "unique_dim", "unique_consecutive", "repeat_interleave.Tensor")
take_unread("fused::repeated_size", "fused::bin_count", "fused::bincount")
