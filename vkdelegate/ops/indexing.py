"""Reading at indices that come from data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, Shape, broadcast_shapes, positions, where
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.ops.arguments import require
from vkdelegate.ops.fused_operands import Origins, dequantized
from vkdelegate.ops.layouts import at_least_vector, compute_like
from vkdelegate.ops.packed_weights import dequantized_rows
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


class Index(NamedTuple):
    value: Expr  # 0 where it is not valid
    is_valid: Expr


def checked_index(builder: Builder, index: Tensor, size: int, from_end: bool = False) -> Index:
    """Indices into a dimension of `size`. With `from_end`, negative ones count from its end."""
    require(index.dtype in (DType.INT64, DType.INT32), "indices must be int64 or int32")
    value = where(index < 0, index + size, index) if from_end else index
    problem = f"an index is out of range for a dimension of size {size}"
    is_valid = (value >= 0) & (value < size)
    return Index(builder.checked(value, is_valid, problem), is_valid)


def placed(x: Tensor, first: int, rank: int) -> Tensor:
    """`x` shaped so that its dimensions start at `first` in an expression of this rank."""
    before, after = first, rank - first - x.rank
    return x.restride(
        (1,) * before + x.shape + (1,) * after, (0,) * before + x.strides + (0,) * after
    )


@dataclass(frozen=True)
class Selection:
    """What `x[indices]` means: the indices broadcast to one block among the other dimensions."""

    indices: dict[int, Tensor]  # by the dimension of `x` that each one indexes
    block: Shape
    first: int  # where the block starts in `shape`
    shape: Shape

    @staticmethod
    def of(x: Tensor, indices: Sequence[Tensor | None]) -> Selection:
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        require(given and len(indices) <= x.rank, "it needs between one index and one a dimension")
        block = broadcast_shapes(index.shape for index in given.values())
        first = min(given) if max(given) - min(given) < len(given) else 0
        others = [size for dim, size in enumerate(x.shape) if dim not in given]
        return Selection(given, block, first, (*others[:first], *block, *others[first:]))


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.UINT8)


def select_at(
    builder: Builder, x: Tensor, indices: Sequence[Tensor | None], from_end: bool
) -> Tensor:
    selection = Selection.of(x, indices)
    rank, end = len(selection.shape), selection.first + len(selection.block)
    others = (
        Position(size, dim, rank)
        for dim, size in enumerate(selection.shape)
        if not selection.first <= dim < end
    )
    where_from = [
        next(others)
        if (index := selection.indices.get(dim)) is None
        else checked_index(builder, placed(index, end - index.rank, rank), size, from_end).value
        for dim, size in enumerate(x.shape)
    ]
    value = builder.take(x, where_from)
    if rank == x.rank and selection.first > 1:
        return compute_like(builder, value, x, selection.shape)
    return builder.compute(value, x.dtype, selection.shape)


@operator("embedding", traits=Trait.MOVES | Trait.TAKES_INDICES | Trait.TAKES_SIZES)
def embedding(
    builder: Builder, table: Tensor, indices: Tensor, *for_training: object, origins: Origins = ()
) -> Tensor:
    require(table.rank == 2, "the table must be a matrix")
    if quantized := dequantized(origins, table):
        row = checked_index(builder, placed(indices, 0, indices.rank + 2), table.shape[0]).value
        return dequantized_rows(builder, quantized, row, list(indices.shape))
    return select_at(builder, table, [indices], from_end=False)


@operator("index_select", traits=Trait.MOVES | Trait.TAKES_INDICES)
def index_select(builder: Builder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    require(index.rank <= 1, "the index must be a vector")
    indices = [*[None] * wrap_dim(dim, x.rank), at_least_vector(index)]
    result = select_at(builder, at_least_vector(x), indices, from_end=False)
    return result if x.rank else builder.reshape(result, ())


@operator("take", whole=True, traits=Trait.MOVES | Trait.TAKES_INDICES)
def take(builder: Builder, x: Tensor, index: Tensor) -> Tensor:
    return select_at(builder, builder.reshape(x, [x.numel]), [index], from_end=True)


@operator("gather", traits=Trait.MOVES | Trait.TAKES_INDICES)
def gather(builder: Builder, x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    if not index.numel:
        return builder.empty(index.shape, x.dtype)
    x, rows = at_least_vector(x), at_least_vector(index)
    dim = wrap_dim(dim, x.rank)
    require_within(rows, x, dim)
    where_from = positions(rows.shape)
    where_from[dim] = checked_index(builder, rows, x.shape[dim]).value
    result = builder.compute(builder.take(x, where_from), x.dtype, rows.shape)
    return builder.reshape(result, index.shape)


def require_within(index: Tensor, x: Tensor, except_dim: int | None = None) -> None:
    sizes = enumerate(zip(index.shape, x.shape, strict=False))
    require(
        index.rank == x.rank
        and all(own <= size or dim == except_dim for dim, (own, size) in sizes),
        f"an index of shape {index.shape} does not fit a tensor of shape {x.shape}",
    )
