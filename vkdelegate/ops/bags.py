"""Sums, means and maxima of bags of embeddings."""

from __future__ import annotations

from math import inf

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, call, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.segments import Fold, fold_rows
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.indexing import checked_index
from vkdelegate.ops.searching import count_before
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_SUM, _MEAN, _MAXIMUM = range(3)


@operator(
    "_embedding_bag", "_embedding_bag_forward_only", traits=Trait.TAKES_INDICES | Trait.TAKES_SIZES
)
def embedding_bag(
    builder: Builder,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_gradients: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding_index: int,
) -> tuple[Tensor, None, None, None]:
    """The other three results serve only the backward pass."""
    require(table.is_float and table.rank == 2, "the table must be a matrix of floats")
    require(indices.rank == offsets.rank == 1, "indices and offsets must be vectors")
    require(mode in (_SUM, _MEAN, _MAXIMUM), "the mode is unknown")
    bags, count, width = offsets.numel - has_last_offset, indices.numel, table.shape[1]
    starts = _checked_offsets(builder, offsets, count)
    bag = count_before(builder, starts, Position(count), with_equal=True) - 1
    keys = builder.compute(call("minimum", bag, bags - 1), DType.INT32, [count])

    def fold(values: Expr, operation: Fold, first: float, columns: int) -> Tensor:
        totals = builder.compute(first, DType.FLOAT32, (bags, columns))
        fold_rows(builder, totals, keys, values, operation, longest_run=count)
        return totals

    rows = indices.unsqueeze(1)
    values = builder.take(
        table, [checked_index(builder, rows, table.shape[0]).value, Position(width)]
    )
    if weights is not None:
        values = values * weights.unsqueeze(1)
    counts = call("not_equal", rows, padding_index)
    sizes = fold(where(counts, 1.0, 0.0), Fold.SUM, 0.0, columns=1)
    if mode == _MAXIMUM:
        maxima = fold(where(counts, values, -inf), Fold.MAXIMUM, -inf, width)
        result = where(sizes > 0.0, maxima, 0.0)
    else:
        if has_last_offset and padding_index < 0:
            # Indices past the last offset join the last bag, but here PyTorch only counts them.
            counts = Position(count, 0, 2) < starts.select(0, -1)
        result = fold(where(counts, values, 0.0), Fold.SUM, 0.0, width)
        if mode == _MEAN:
            result = result / call("maximum", sizes, 1.0)
    return as_tensor(builder, result, table.dtype), None, None, None


def _checked_offsets(builder: Builder, offsets: Tensor, count: int) -> Tensor:
    at = Position(offsets.numel)
    previous = builder.take(offsets, [call("maximum", at - 1, 0)])
    is_valid = (previous <= offsets) & (offsets <= where(at > 0, count, 0)) & (offsets >= 0)
    problem = "the offsets of bags do not rise from 0 to at most the number of indices"
    return builder.compute(builder.checked(offsets, is_valid, problem), DType.INT32)
