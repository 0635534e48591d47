"""Slices of padded tensors or at unread numbers, and what puts tensors together."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, as_expr, call, cast, clamp, positions, where
from vkdelegate.ir.tensor import Tensor, ceil_div, wrap_dim
from vkdelegate.ir.unread import Bounded, Padded, Size, Unread, bounds, cut, holds_unread, operand
from vkdelegate.ops import views
from vkdelegate.ops.bounded.indexing import index_within
from vkdelegate.ops.bounded.numbers import calculate, ensure_that
from vkdelegate.ops.bounded.padding import (
    common,
    extents,
    fitted,
    room_for,
)
from vkdelegate.ops.bounded.table import Plain, only_if, rule
from vkdelegate.ops.promotion import promote_types
from vkdelegate.ops.views import with_copies


def _slice_end(builder: Builder, end: Size, size: Size) -> Size:
    """As Python reads one end of a slice."""
    of = partial(calculate, builder)
    least, most = bounds(end)
    if most < 0:
        end = of("add", end, size)
    elif least < 0:
        end = of("ite", of("lt", end, 0), of("add", end, size), end)
    within: Size = of("min", of("max", end, 0), size)
    return within


def _at(builder: Builder, x: Tensor, dim: int, places: Expr) -> Expr:
    """The elements at these places along `dim`. Outside the tensor they are any of its own."""
    at = positions(x.shape)
    at[dim] = clamp(places, 0, max(x.shape[dim] - 1, 0))
    return builder.take(x, at)


def _taken(builder: Builder, x: Tensor, dim: int, length: int, first: Size, step: int) -> Tensor:
    if not isinstance(first, Unread):
        return x.narrow(dim, first, length, step)
    places = Position(length, dim, x.rank) * step + first.tensor
    return builder.compute(_at(builder, x, dim, places), x.dtype)


@rule(*with_copies("slice.Tensor"))
def slice_of(
    builder: Builder, plain: Plain, x: Bounded, dim: int, start: Any, end: Any, step: int
) -> Bounded:
    only_if(not holds_unread(step) and step > 0)
    x = Padded.of(x)
    dim, sizes, of = wrap_dim(dim, x.rank), list(x.sizes), partial(calculate, builder)
    if not holds_unread((sizes[dim], start, end)):
        return cut(plain(x.tensor, dim, start, end, step), sizes)
    last = sizes[dim] if end is None else _slice_end(builder, end, sizes[dim])
    first, room = start or 0, x.tensor.shape[dim]
    if isinstance(first, Unread) or first < 0:
        room = room if isinstance(first, Unread) else min(room, -first)
        first = _slice_end(builder, first, sizes[dim])
    else:
        room = max(room - first, 0)
    distance = of("max", of("sub", last, first), 0)
    size = of("floordiv", of("add", distance, step - 1), step)
    length = int(min(bounds(size)[1], ceil_div(room, step)))
    sizes[dim] = of("min", size, length)
    return cut(_taken(builder, x.tensor, dim, length, first, step), sizes)


@rule(*with_copies("select.int"))
def select(builder: Builder, plain: Plain, x: Bounded, dim: int, index: Size) -> Bounded:
    x = Padded.of(x)
    dim, sizes = wrap_dim(dim, x.rank), list(x.sizes)
    size = sizes.pop(dim)
    if not holds_unread((size, index)):
        return cut(plain(x.tensor, dim, index), sizes)
    only_if(x.tensor.shape[dim])
    at = index_within(builder, as_expr(operand(index)), True, size, from_end=True)
    return cut(_taken(builder, x.tensor, dim, 1, Unread(at), 1).select(dim, 0), sizes)


@rule("slice_scatter")
def slice_scatter(
    builder: Builder, plain: Plain, x: Bounded, source: Bounded, dim: int, *place: Any
) -> Bounded:
    x, (start, _, step) = Padded.of(x), place
    dim, view = wrap_dim(dim, x.rank), partial(views.slice_of, builder)
    covered = Padded.of(slice_of(builder, view, x, dim, *place))
    rows = fitted(builder, source, extents(covered)).tensor.expand(covered.tensor.shape)
    if not holds_unread((x.sizes[dim], place)):
        return cut(plain(x.tensor, rows, dim, *place), x.sizes)
    first = _slice_end(builder, start or 0, x.sizes[dim])
    past = Position(x.tensor.shape[dim], dim, x.rank) - operand(first)
    row, dtype = past // step, x.tensor.dtype
    is_new = (past >= 0) & call("equal", past % step, 0) & (row < operand(covered.sizes[dim]))
    value = where(is_new, cast(_at(builder, rows, dim, row), dtype), x.tensor)
    return cut(builder.compute(value, dtype), x.sizes)


@rule("select_scatter")
def select_scatter(
    builder: Builder, plain: Plain, x: Bounded, source: Bounded, dim: int, index: Size
) -> Bounded:
    x = Padded.of(x)
    dim, shape, dtype = wrap_dim(dim, x.rank), extents(x), x.tensor.dtype
    length, size = shape.pop(dim)
    row = fitted(builder, source, shape).tensor.expand([each for each, _ in shape]).unsqueeze(dim)
    at = index_within(builder, as_expr(operand(index)), True, size, from_end=True)
    value = where(call("equal", Position(length, dim, x.rank), at), cast(row, dtype), x.tensor)
    return cut(builder.compute(value, dtype), x.sizes)


@rule("constant_pad_nd", "pad")
def pad(builder: Builder, plain: Plain, x: Bounded, amounts: Sequence[Size], *rest: Any) -> Bounded:
    only_if(not holds_unread(rest))
    x, mode, fill = Padded.of(x), rest[0] if len(rest) == 2 else "constant", rest[-1] or 0
    fixed, of = list(amounts), partial(calculate, builder)
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim, tensor, sizes = wrap_dim(-1 - back, x.rank), x.tensor, list(x.sizes)
        if holds_unread((sizes[dim], before, after)) and (before, after) != (0, 0):
            only_if(mode == "constant")
            left = of("add", of("add", sizes[dim], of("min", after, 0)), of("min", before, 0))
            ensure_that(builder, "ge", left, 0, "a negative padding cuts off more than there is")
            size = of("add", of("add", sizes[dim], after), before)
            at = Position(room_for(builder, size), dim, x.rank) - operand(before)
            is_own = (at >= 0) & (at < operand(sizes[dim]))
            value = where(is_own, _at(builder, tensor, dim, at), cast(fill, tensor.dtype))
            sizes[dim], fixed[2 * back : 2 * back + 2] = size, (0, 0)
            x = Padded.of(cut(builder.compute(value, tensor.dtype), sizes))
    return cut(plain(x.tensor, fixed, *rest), x.sizes)


@rule("cat")
def cat(builder: Builder, plain: Plain, tensors: Sequence[Bounded], dim: int) -> Bounded:
    parts = [Padded.of(each) for each in tensors]
    rank = parts[0].rank
    only_if(all(each.rank == rank for each in parts))
    dim = wrap_dim(dim, rank)
    columns = list(zip(*map(extents, parts), strict=True))
    # Unlike in a broadcast, a size of 1 is only that.
    only_if(
        not any(
            holds_unread(each) and (1, 1) in each for each in columns[:dim] + columns[dim + 1 :]
        )
    )
    shared = [None if at == dim else common(each) for at, each in enumerate(columns)]
    parts = [fitted(builder, each, shared) for each in parts]
    sizes = list(parts[0].sizes)
    ends: list[Size] = [0]
    for each in parts:
        ends.append(calculate(builder, "add", ends[-1], each.sizes[dim]))
    sizes[dim] = ends[-1]
    if not any(dim in each.dims for each in parts[:-1]):
        return cut(plain([each.tensor for each in parts], dim), sizes)

    room = sum(each.tensor.shape[dim] for each in parts)
    at = Position(int(min(room, bounds(sizes[dim])[1])), dim, rank)
    dtype = reduce(promote_types, [each.tensor.dtype for each in parts])
    value = cast(0, dtype)
    for each, start in zip(parts, map(operand, ends), strict=False):
        value = where(at >= start, cast(_at(builder, each.tensor, dim, at - start), dtype), value)
    return cut(builder.compute(value, dtype), sizes)
