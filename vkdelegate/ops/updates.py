"""Applies updates at indices that come from data, as if one after another.

That is the order of PyTorch on a CPU: among equal indices the last one wins, and sums round the
same way on every run. An update whose index is out of range changes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from operator import and_

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Operand, Position, call, cast, positions, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels import rows
from vkdelegate.kernels.segments import Fold, fold_rows
from vkdelegate.kernels.sort import argsort, pick
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.indexing import Index, placed

_MOST_UNROLLED = 8  # updates that compare their indices inside the dispatch that stores them
_MOST_PAIRS = 1 << 22  # comparisons that cost less than a sort


@dataclass(frozen=True)
class Updates:
    """Values shaped [*groups, count, *columns]. Only updates of one group can meet.

    `address` indexes the target's dimensions `dims`, and broadcasts to the values with no columns
    of its own. The target's other dimensions are the columns.
    """

    dims: Sequence[int]
    address: Sequence[Index]
    values: Tensor
    count_dim: int

    @property
    def count(self) -> int:
        return self.values.shape[self.count_dim]

    @property
    def is_valid(self) -> Expr:
        return reduce(and_, [index.is_valid for index in self.address])

    def of_constant(self, builder: Builder, value: Operand, dtype: DType) -> Updates:
        return replace(self, values=builder.compute(value, dtype, ()).expand(self.values.shape))

    def order_for(self, x: Tensor) -> list[int]:
        return [*self.dims, *(dim for dim in range(x.rank) if dim not in self.dims)]

    def keys(self, builder: Builder, x: Tensor) -> Tensor:
        """Each address as one number, or -1 where it is not valid."""
        key = self.address[0].value
        for dim, index in zip(self.dims[1:], self.address[1:], strict=True):
            key = key * x.shape[dim] + index.value
        shape = [size if dim <= self.count_dim else 1 for dim, size in enumerate(self.values.shape)]
        return builder.compute(where(self.is_valid, key, -1), DType.INT32, shape, range(len(shape)))


def assign(builder: Builder, x: Tensor, updates: Updates) -> Tensor:
    """`x` with the updates stored. State changes in place, unless there are very many."""
    values, dim = updates.values, updates.count_dim
    if not values.numel:
        return x
    require(x.numel, "an empty tensor has no element to write to")
    may_differ = updates.count > 1 and values.strides[dim]
    pairs = prod(values.shape[: dim + 1]) * updates.count
    if not builder.fits(x) or (
        may_differ and updates.count > _MOST_UNROLLED and pairs > _MOST_PAIRS
    ):
        return fold(builder, x, updates, Fold.REPLACE)
    # Updates that meet all store the last one's value, so their order makes no difference.
    value = _last_values(builder, values, updates.keys(builder, x), dim) if may_differ else values
    result = builder.overwritable(x)
    target = result.permute(updates.order_for(x))
    where_to = [*(index.value for index in updates.address), *positions(values.shape)[dim + 1 :]]
    unchanged = builder.take(target, where_to)
    builder.put(target, where_to, where(updates.is_valid, cast(value, x.dtype), unchanged))
    return result


def _last_values(builder: Builder, values: Tensor, keys: Tensor, dim: int) -> Expr:
    """For each update, the value of the last one that has the same key."""
    count = values.shape[dim]
    if count <= _MOST_UNROLLED:
        value: Expr = values
        for other in range(1, count):
            meets = call("equal", keys, keys.narrow(dim, other, 1))
            value = where(meets, values.narrow(dim, other, 1), value)
        return value
    meets = call("equal", keys.unsqueeze(-1), keys.unsqueeze(-1).transpose(dim, -1))
    last = rows.reduce(
        builder, where(meets, Position(count), 0), [keys.rank], rows.Reduction.MAXIMUM
    )
    where_from = positions(values.shape)
    where_from[dim] = last.select(-1, 0)
    return builder.take(values, where_from)


def fold(builder: Builder, x: Tensor, updates: Updates, operation: Fold) -> Tensor:
    """`x` with the updates folded into what it holds, in float32 or int64."""
    values, dim = updates.values, updates.count_dim
    if not values.numel:
        return x
    require(x.numel, "an empty tensor has no element to write to")
    total, columns = prod(values.shape[: dim + 1]), values.shape[dim + 1 :]
    keys = builder.reshape(updates.keys(builder, x), (total // updates.count, updates.count))
    order = argsort(builder, keys, updates.count, descending=False)

    # The sorted values, as one row for each update of every group.
    rank = 1 + len(columns)
    row, *column = positions((total, *columns))
    where_from = [placed(builder.reshape(order, [total]), 0, rank), *column]
    if dim:
        values = builder.reshape(values, (total // updates.count, updates.count, *columns))
        where_from.insert(0, row // updates.count)
    value = cast(builder.take(values, where_from), x.dtype)

    wide = DType.FLOAT32 if x.is_float else DType.INT64
    result = builder.compute(x, wide, order=updates.order_for(x))
    totals = builder.reshape(
        result.permute(updates.order_for(x)), (x.numel // prod(columns), *columns)
    )
    flat_keys = builder.reshape(pick(builder, keys, order), [total])
    fold_rows(builder, totals, flat_keys, value, operation, longest_run=updates.count)
    return as_tensor(builder, result, x.dtype)
