"""Reading and writing at padded indices, or in padded tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Operand, call, where
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.ir.unread import Bounded, Padded, Size, Unread, cut, holds_unread, is_same, operand
from vkdelegate.ops.arguments import require
from vkdelegate.ops.bounded.padding import (
    Extent,
    broadcast,
    extents,
    filled,
    fitted,
    is_inside,
    resized,
    sizes_of,
)
from vkdelegate.ops.bounded.table import Plain, only_if, rule
from vkdelegate.ops.indexing import Selection, select_at


def index_within(
    builder: Builder, index: Expr, counts: Operand, size: Size, from_end: bool, other: int = 0
) -> Tensor:
    """Checks the indices where `counts` is true, and makes `other` of the rest."""
    require(not index.is_float, "indices must be integers")
    value = where(index < 0, index + operand(size), index) if from_end else index
    is_valid = ((value >= 0) & (value < operand(size))) | call("equal", counts, 0)
    what = "whose size depends on data" if isinstance(size, Unread) else f"of size {size}"
    value = builder.checked(value, is_valid, f"an index is out of range for a dimension {what}")
    return builder.compute(where(counts, value, other), DType.INT64)


def _into(
    builder: Builder, x: Padded, dim: int, index: Padded, from_end: bool, other: int = 0
) -> Tensor:
    only_if(x.tensor.shape[dim] or not index.tensor.numel)
    return index_within(builder, index.tensor, is_inside(index), x.sizes[dim], from_end, other)


class _Selected:
    """`x[indices]`, where any of those may be padded."""

    def __init__(self, builder: Builder, x: Bounded, indices: Sequence[Bounded | None]) -> None:
        self.x = Padded.of(x)
        block = broadcast([extents(Padded.of(each)) for each in indices if each is not None])
        self._block = block
        self._builder = builder
        self._indices = [each and fitted(builder, each, block) for each in map(_optional, indices)]
        tensors = [None if each is None else each.tensor for each in self._indices]
        selection = Selection.of(self.x.tensor, tensors)
        others = [each for dim, each in enumerate(extents(self.x)) if dim not in selection.indices]
        self.first_dim = min(selection.indices)
        self.shape: list[Extent] = [*others[: selection.first], *block, *others[selection.first :]]

    def indices(self, from_end: bool, spare: int = 0) -> list[Tensor | None]:
        """In the padding the first index is `spare`, and the others are 0."""
        lengths, sizes = [length for length, _ in self._block], tuple(sizes_of(self._block))
        found: list[Tensor | None] = [None] * len(self._indices)
        for dim, each in enumerate(self._indices):
            if each is not None:
                index = Padded(each.tensor.expand(lengths), sizes)
                other = spare if dim == self.first_dim else 0
                found[dim] = _into(self._builder, self.x, dim, index, from_end, other)
        return found


def _optional(x: Bounded | None) -> Padded | None:
    return None if x is None else Padded.of(x)


def read(
    builder: Builder, x: Bounded, indices: Sequence[Bounded | None], from_end: bool
) -> Bounded:
    selected = _Selected(builder, x, indices)
    result = select_at(builder, selected.x.tensor, selected.indices(from_end), from_end=False)
    return cut(result, sizes_of(selected.shape))


def _with_spare(
    builder: Builder, x: Padded, dim: int, write: Callable[[Tensor], Tensor]
) -> Bounded:
    """The updates in the padding go to one more slice along `dim`, which is then dropped."""
    length = x.tensor.shape[dim]
    return cut(write(resized(builder, x.tensor, dim, length + 1)).narrow(dim, 0, length), x.sizes)


def write(
    builder: Builder,
    plain: Plain,
    x: Bounded,
    indices: Sequence[Bounded | None],
    values: Bounded | float,
    from_end: bool = True,
) -> Bounded:
    """`plain` takes the tensor, the indices and the values."""
    selected = _Selected(builder, x, indices)
    x, dim = selected.x, selected.first_dim
    safe = selected.indices(from_end, spare=x.tensor.shape[dim])
    if isinstance(values, Tensor | Padded):
        values = filled(builder, fitted(builder, values, selected.shape), 0)
    return _with_spare(builder, x, dim, lambda target: plain(target, safe, values))


def _along(x: Bounded, dim: int, index: Bounded) -> list[Bounded | None]:
    rank = Padded.of(x).rank
    only_if(rank and Padded.of(index).rank == 1)
    return [*[None] * wrap_dim(dim, rank), index]


@rule("index_select")
def index_select(builder: Builder, plain: Plain, x: Bounded, dim: int, index: Bounded) -> Bounded:
    return read(builder, x, _along(x, dim, index), from_end=False)


@rule("embedding")
def embedding(builder: Builder, plain: Plain, table: Bounded, ids: Bounded, *rest: Any) -> Bounded:
    table, ids = Padded.of(table), Padded.of(ids)
    result = plain(table.tensor, _into(builder, table, 0, ids, from_end=False), *rest)
    return cut(result, [*ids.sizes, table.sizes[1]])


def _lines(x: Bounded, dim: int, index: Bounded) -> tuple[Padded, int, Padded]:
    """For a gather or a scatter. Only along `dim` may the two be padded differently."""
    x, index = Padded.of(x), Padded.of(index)
    only_if(x.rank == index.rank > 0)
    dim = wrap_dim(dim, x.rank)
    for other in {*x.dims, *index.dims} - {dim}:
        only_if(is_same(x.sizes[other], index.sizes[other]))
    return x, dim, index


@rule("gather")
def gather(builder: Builder, plain: Plain, x: Bounded, dim: int, at: Bounded, *_: bool) -> Bounded:
    x, dim, at = _lines(x, dim, at)
    return cut(plain(x.tensor, dim, _into(builder, x, dim, at, from_end=False), False), at.sizes)


@rule("scatter.src", "scatter.value", "scatter_add", "scatter.reduce", "scatter.value_reduce")
@rule("scatter_reduce.two")
def scatter(
    builder: Builder, plain: Plain, x: Bounded, dim: int, at: Bounded, source: Any, *options: Any
) -> Bounded:
    x, dim, at = _lines(x, dim, at)
    only_if(not isinstance(source, Unread))
    if isinstance(source, Tensor | Padded):
        source = Padded.of(source)
        only_if(source.rank == at.rank)
        only_if(all(is_same(source.sizes[d], at.sizes[d]) for d in {*source.dims, *at.dims}))
        source = filled(builder, source, 0)
    safe = _into(builder, x, dim, at, from_end=False, other=x.tensor.shape[dim])
    return _with_spare(builder, x, dim, lambda target: plain(target, dim, safe, source, *options))


def _register_slices(from_end: bool, *names: str) -> None:
    @rule(*names)
    def lower(
        builder: Builder, plain: Plain, x: Bounded, dim: int, at: Bounded, source: Any, *rest: Any
    ) -> Bounded:
        only_if(not isinstance(source, Unread) and not holds_unread(rest))

        def at_slices(target: Tensor, indices: Sequence[Tensor], values: Any) -> Any:
            return plain(target, dim, indices[-1], values, *rest)

        return write(builder, at_slices, x, _along(x, dim, at), source, from_end)


_register_slices(False, "index_add", "index_copy", "index_reduce")
_register_slices(True, "index_fill.int_Scalar", "index_fill.int_Tensor")
