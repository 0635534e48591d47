"""What a mask selects. The results are padded to the size of the mask, beside a count."""

from __future__ import annotations

from collections.abc import Sequence

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import cast, clamp, positions, where
from vkdelegate.ir.tensor import Tensor, dense_strides
from vkdelegate.ir.unread import Bounded, Padded, cut, holds_unread
from vkdelegate.ops import scattering
from vkdelegate.ops.arguments import require
from vkdelegate.ops.bounded.indexing import read, write
from vkdelegate.ops.bounded.numbers import ensure_that
from vkdelegate.ops.bounded.padding import broadcast, extents, filled, fitted, sizes_of
from vkdelegate.ops.bounded.table import take_unread
from vkdelegate.ops.indexing import is_mask, placed, select_at
from vkdelegate.ops.marks import marks_of, nonzero_static
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_Indices = Sequence["Bounded | None"]


def _is_mask(index: Bounded | None) -> bool:
    return index is not None and is_mask(Padded.of(index).tensor)


def _fitted_mask(builder: Builder, x: Bounded, first: int, mask: Bounded) -> Padded:
    covered = extents(Padded.of(x))[first : first + Padded.of(mask).rank]
    mask = fitted(builder, mask, covered)
    require(
        mask.rank and mask.tensor.shape == tuple(length for length, _ in covered),
        f"a mask of {mask.tensor.shape} does not fit {Padded.of(x).tensor.shape}",
    )
    return Padded(mask.tensor, tuple(sizes_of(covered)))


def _without_masks(builder: Builder, x: Bounded, indices: _Indices) -> _Indices:
    """Each mask becomes the positions of its nonzeros, one index for each of its dimensions."""
    found: list[Bounded | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            found.append(index)
            continue
        mask = filled(builder, _fitted_mask(builder, x, len(found), index), 0)
        marks = marks_of(builder, mask)
        for length, stride in zip(mask.shape, dense_strides(mask.shape), strict=True):
            along = marks.places // stride % max(length, 1) if mask.rank > 1 else marks.places
            found.append(cut(builder.compute(along, DType.INT32), [marks.found]))
    return found


@operator("nonzero", traits=Trait.MAGNIFIES)
def nonzero(builder: Builder, x: Bounded) -> Bounded:
    mask = filled(builder, Padded.of(x), 0)
    count = marks_of(builder, mask).found
    return cut(nonzero_static(builder, mask, mask.numel, 0), [count, mask.rank])


@operator("masked_select", traits=Trait.MOVES)
def masked_select(builder: Builder, x: Bounded, mask: Bounded) -> Bounded:
    shape = broadcast([extents(Padded.of(each)) for each in (x, mask)]) or [(1, 1)]
    lengths, sizes = [length for length, _ in shape], sizes_of(shape)
    x, mask = (cut(fitted(builder, e, shape).tensor.expand(lengths), sizes) for e in (x, mask))
    return index(builder, x, [mask])


@operator("index.Tensor", "_unsafe_index.Tensor", traits=Trait.MOVES | Trait.TAKES_INDICES)
def index(builder: Builder, x: Bounded, indices: _Indices) -> Bounded:
    given = _without_masks(builder, x, indices)
    if isinstance(x, Padded) or holds_unread(given):
        return read(builder, x, given, from_end=True)
    return select_at(builder, x, _tensors(given), from_end=True)


def _tensors(indices: _Indices) -> list[Tensor | None]:
    return [None if each is None else Padded.of(each).tensor for each in indices]


@operator("index_put", "_unsafe_index_put", traits=Trait.ACCUMULATES | Trait.TAKES_INDICES)
def index_put(
    builder: Builder, x: Bounded, indices: _Indices, values: Bounded, accumulate: bool
) -> Bounded:
    given = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    if len(given) == 1 and _is_mask(given[0][1]):
        return _put_under_mask(builder, Padded.of(x), *given[0], Padded.of(values), accumulate)

    def plain(target: Tensor, at: Sequence[Tensor | None], new: Tensor) -> Tensor:
        return scattering.index_put(builder, target, at, new, accumulate)

    indices = _without_masks(builder, x, indices)
    if isinstance(x, Padded) or isinstance(values, Padded) or holds_unread(indices):
        return write(builder, plain, x, indices, values)
    return plain(x, _tensors(indices), values)


def _put_under_mask(
    builder: Builder, x: Padded, first: int, given: Bounded, values: Padded, accumulate: bool
) -> Bounded:
    """The result has the shape of `x`, so each element finds its own new value."""
    if Padded.of(given).rank:
        given = _fitted_mask(builder, x, first, given)
    mask, own = filled(builder, Padded.of(given), 0), extents(x)
    end, marks = first + mask.rank, marks_of(builder, mask)
    # The mask's dimensions are one in `values`, with an entry for each element that is set.
    counted_at = values.rank - 1 - (x.rank - end)
    is_each = counted_at >= 0 and values.sizes[counted_at] != 1
    selected = (values.tensor.shape[counted_at], marks.found) if is_each else (1, 1)
    if is_each and counted_at not in values.dims:
        problem = f"a mask does not select the {selected[0]} elements that it is given"
        ensure_that(builder, "eq", marks.found, selected[0], problem)
        selected = selected[0], selected[0]
    shape = [*own[:first], selected, *own[end:]]
    rows = scattering.broadcast(fitted(builder, values, shape).tensor, [n for n, _ in shape])
    number = placed(marks.totals, first, x.rank) - 1
    row = clamp(number, 0, max(selected[0] - 1, 0)) if is_each else 0
    at, old = positions(x.tensor.shape), x.tensor
    new = cast(builder.take(rows, [*at[:first], row, *at[end:]]), old.dtype)
    is_set = cast(placed(mask, first, x.rank), DType.BOOL)
    return cut(
        builder.compute(where(is_set, old + new if accumulate else new, old), old.dtype), x.sizes
    )


take_unread("nonzero", "masked_select", "index.Tensor", "_unsafe_index.Tensor")
take_unread("index_put", "_unsafe_index_put")
