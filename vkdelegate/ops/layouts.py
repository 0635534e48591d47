"""Chooses the memory order of results that are gathered from other tensors."""

from __future__ import annotations

from collections.abc import Sequence

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Operand
from vkdelegate.ir.tensor import Tensor


def order_like(x: Tensor) -> list[int]:
    """Channels-last if `x` is, and otherwise row-major."""
    if x.rank > 2 and x.shape[1] > 1 and x.strides[1] == 1 and not x.is_contiguous:
        return [0, *range(2, x.rank), 1]
    return list(range(x.rank))


def compute_like(
    builder: Builder, value: Operand, x: Tensor, shape: Sequence[int] | None = None
) -> Tensor:
    """`value` with the type, rank and layout of `x`, and its shape unless another is given."""
    return builder.compute(value, x.dtype, x.shape if shape is None else shape, order_like(x))


def at_least_vector(x: Tensor) -> Tensor:
    """Operators that take a dimension treat rank 0 as one element."""
    return x if x.rank else x.unsqueeze(0)


def regrouped(
    builder: Builder, source: Tensor, shape: Sequence[int], order: Sequence[int]
) -> Tensor:
    """Merges neighbouring dimensions of `source` to make `shape`, copying it if it must."""
    if (view := source.view(shape)) is not None:
        return view
    result = builder.empty(shape, source.dtype, order)
    builder.write(builder.reshape(result, source.shape), source)
    return result
