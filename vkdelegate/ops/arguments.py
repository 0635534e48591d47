"""Checks and conversions of arguments that many operators share."""

from __future__ import annotations

from collections.abc import Sequence

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Shape, where
from vkdelegate.ir.tensor import Tensor


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def ensured(builder: Builder, value: Expr, is_valid: Expr, problem: str) -> Expr:
    """`Builder.checked` for floats too."""
    return where(builder.checked(1, is_valid, problem), value, 0)


def per_dimension(values: int | Sequence[int], count: int) -> Shape:
    """An argument such as a stride, which may be given once for all dimensions."""
    values = (values,) if isinstance(values, int) else tuple(values)
    require(
        len(values) in (1, count), f"{values} does not give a value for each of {count} dimensions"
    )
    return values * (count // len(values))


def as_tensor(builder: Builder, value: Expr, dtype: DType) -> Tensor:
    """`value` itself if it is already such a tensor."""
    return (
        value
        if isinstance(value, Tensor) and value.dtype is dtype
        else builder.compute(value, dtype)
    )


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along one dimension of a tensor."""
    return vector.unflatten(0, (vector.numel, *[1] * (rank - 1 - dim)))
