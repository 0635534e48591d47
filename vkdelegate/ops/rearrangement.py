"""Operators that move elements to places that the shapes alone decide."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, cast, positions, where
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.ops import views
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.layouts import compute_like, order_like, regrouped
from vkdelegate.ops.promotion import result_type
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

# Within these, reading every part for each element costs less than a dispatch for each part.
_MOST_SELECTED_PARTS = 3
_MOST_SELECTED_ELEMENTS = 1 << 20


@operator("cat", traits=Trait.MOVES)
def cat(builder: Builder, tensors: Sequence[Tensor], dim: int) -> Tensor:
    require(tensors and all(each.rank for each in tensors), "it joins tensors of rank 1 or more")
    dtype = result_type(*tensors)
    # PyTorch lets an empty vector join tensors of any shape.
    shaped = [each for each in tensors if each.shape != (0,)]
    if not shaped:
        return builder.empty((0,), dtype)
    dim = wrap_dim(dim, shaped[0].rank)
    rests = {(each.rank, each.shape[:dim], each.shape[dim + 1 :]) for each in shaped}
    require(len(rests) == 1, f"the shapes differ outside dimension {dim}")
    _, before, after = rests.pop()
    shape = (*before, sum(each.shape[dim] for each in shaped), *after)
    parts = [each for each in shaped if each.numel]
    if len(parts) == 1:
        return as_tensor(builder, parts[0], dtype)
    order = order_like(max(shaped, key=lambda each: each.numel))
    is_small = len(parts) <= _MOST_SELECTED_PARTS and prod(shape) <= _MOST_SELECTED_ELEMENTS
    if is_small and len({each.shape for each in parts}) == 1:
        result = builder.empty(shape, dtype, order)
        target = result.unflatten(dim, (len(parts), parts[0].shape[dim]))
        builder.write(target, _stacked(parts, dim, dtype))
        return result
    result, start = builder.empty(shape, dtype, order), 0
    for part in parts:
        builder.write(result.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]
    return result


def _stacked(parts: Sequence[Tensor], dim: int, dtype: DType) -> Expr:
    """One expression, so that it fuses with what comes before and after, as in rotary embedding."""
    number = Position(len(parts), dim, parts[0].rank + 1)
    value, *others = (cast(part.unsqueeze(dim), dtype) for part in parts)
    for at, other in enumerate(others, 1):
        value = where(number < at, value, other)
    return value


@operator("copy", traits=Trait.MOVES)
def copy(builder: Builder, x: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    while source.rank > x.rank and source.shape[0] == 1:
        source = source.select(0, 0)
    return as_tensor(builder, source.expand(x.shape), x.dtype)


@operator("repeat", traits=Trait.MOVES)
def repeat(builder: Builder, x: Tensor, counts: Sequence[int]) -> Tensor:
    require(len(counts) >= x.rank, "it needs a count for each dimension")
    x = x.expand((1,) * (len(counts) - x.rank) + x.shape)
    shape = [count * size for count, size in zip(counts, x.shape, strict=True)]
    tiled = x
    for dim in reversed(range(x.rank)):
        tiled = tiled.unsqueeze(dim)
    pairs = [each for pair in zip(counts, x.shape, strict=True) for each in pair]
    return regrouped(builder, tiled.expand(pairs), shape, order_like(x))


@operator("flip", traits=Trait.MOVES)
def flip(builder: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    if x.numel <= 1:
        return x
    where_from = positions(x.shape)
    for dim in {wrap_dim(dim, x.rank) for dim in dims}:
        where_from[dim] = x.shape[dim] - 1 - where_from[dim]
    return compute_like(builder, builder.take(x, where_from), x)


@operator("roll", whole=True, traits=Trait.MOVES)
def roll(builder: Builder, x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    require(len(shifts) == (len(dims) or 1), "it needs one shift for each dimension")
    if x.numel <= 1:
        return x
    if not dims:
        return builder.reshape(roll(builder, builder.reshape(x, [x.numel]), shifts, [0]), x.shape)
    where_from = positions(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[wrap_dim(dim, x.rank)]
        moved = where_from[dim] - shift % size
        where_from[dim] = where(moved < 0, moved + size, moved)
    return compute_like(builder, builder.take(x, where_from), x)


def _diagonal_numbers(x: Tensor) -> Expr:
    require(x.rank >= 2, "it takes matrices")
    row, column = positions(x.shape[-2:])
    return column - row


@operator("tril", whole=True, traits=Trait.MOVES | Trait.TAKES_SIZES)
def tril(builder: Builder, x: Tensor, diagonal: int) -> Tensor:
    return builder.compute(where(_diagonal_numbers(x) <= diagonal, x, 0), x.dtype)


@operator("triu", whole=True, traits=Trait.MOVES | Trait.TAKES_SIZES)
def triu(builder: Builder, x: Tensor, diagonal: int) -> Tensor:
    return builder.compute(where(_diagonal_numbers(x) >= diagonal, x, 0), x.dtype)


@operator("pixel_shuffle", whole=True, traits=Trait.MOVES)
def pixel_shuffle(builder: Builder, x: Tensor, factor: int) -> Tensor:
    require(x.rank >= 3 and factor > 0, "it takes images and a positive factor")
    *batch, depth, height, width = x.shape
    channels = depth // factor**2
    cells = x.unflatten(-3, (channels, factor, factor)).move(-3, -1).move(-4, -3)
    return regrouped(
        builder, cells, (*batch, channels, height * factor, width * factor), order_like(x)
    )


@operator("pixel_unshuffle", whole=True, traits=Trait.MOVES)
def pixel_unshuffle(builder: Builder, x: Tensor, factor: int) -> Tensor:
    require(x.rank >= 3 and factor > 0, "it takes images and a positive factor")
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    cells = x.unflatten(-1, (width, factor)).unflatten(-3, (height, factor))
    cells = cells.move(-3, -4).move(-1, -3)
    return regrouped(builder, cells, (*batch, channels * factor**2, height, width), order_like(x))


@operator("channel_shuffle", whole=True, traits=Trait.MOVES)
def channel_shuffle(builder: Builder, x: Tensor, groups: int) -> Tensor:
    require(x.rank >= 2 and groups > 0, "it takes channels in at least one group")
    grouped = x.unflatten(1, (groups, x.shape[1] // groups))
    return regrouped(builder, grouped.transpose(1, 2), x.shape, order_like(x))


@operator("as_strided", "as_strided_copy", traits=Trait.VIEW)
def as_strided(
    builder: Builder, x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Tensor:
    """The strides refer to `x` in row-major order."""
    offset = offset or 0
    require(len(shape) == len(strides), "it needs one stride for each dimension")
    require(min((offset, *shape, *strides)) >= 0, "sizes and strides must not be negative")
    if 0 in shape:
        return builder.empty(shape, x.dtype)
    view = builder.contiguous(x).restride(shape, strides, offset)
    require(offset + view.reach < x.numel, "the view reaches outside its tensor")
    return view


def _overwrite(builder: Builder, part: Tensor, source: Tensor) -> None:
    require(part.shape == source.shape, f"shape {source.shape} cannot replace {part.shape}")
    builder.write(part, source)


@operator("slice_scatter", traits=Trait.MOVES | Trait.TAKES_SIZES)
def slice_scatter(
    builder: Builder,
    x: Tensor,
    source: Tensor,
    dim: int,
    start: int | None,
    end: int | None,
    step: int,
) -> Tensor:
    if source.shape == x.shape == views.slice_of(builder, x, dim, start, end, step).shape:
        return as_tensor(builder, source, x.dtype)
    result = builder.overwritable(x)
    _overwrite(builder, views.slice_of(builder, result, dim, start, end, step), source)
    return result


@operator("as_strided_scatter", traits=Trait.MOVES | Trait.TAKES_SIZES)
def as_strided_scatter(
    builder: Builder,
    x: Tensor,
    source: Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int | None,
) -> Tensor:
    result = builder.compute(x, x.dtype, order=range(x.rank))
    part, reach = as_strided(builder, result, shape, strides, offset), 0
    for stride, size in sorted(zip(strides, shape)):
        require(size < 2 or stride > reach or not part.numel, "its view may overlap itself")
        reach += stride * (size - 1)
    _overwrite(builder, part, source)
    return result


@operator("select_scatter", whole=True, traits=Trait.MOVES | Trait.TAKES_SIZES)
def select_scatter(builder: Builder, x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    result = builder.overwritable(x)
    _overwrite(builder, result.select(dim, index), source)
    return result


@operator("diagonal_scatter", whole=True, traits=Trait.MOVES | Trait.TAKES_SIZES)
def diagonal_scatter(
    builder: Builder, x: Tensor, source: Tensor, offset: int, first: int, second: int
) -> Tensor:
    result = builder.overwritable(x)
    _overwrite(builder, views.diagonal(builder, result, offset, first, second), source)
    return result
