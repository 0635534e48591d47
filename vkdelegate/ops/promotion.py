"""PyTorch's type promotion."""

from __future__ import annotations

from functools import reduce
from typing import TypeAlias

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.expr import Operand, cast
from vkdelegate.ir.tensor import Tensor

Scalar: TypeAlias = "Tensor | bool | int | float"  # the result of `.item()` arrives as a tensor


def promote_types(first: DType, second: DType) -> DType:
    """The smallest type that stands for both, as `torch.promote_types` gives it."""
    if first is second:
        return first
    if first.is_complex or second.is_complex:
        return DType.COMPLEX128 if first.is_double or second.is_double else DType.COMPLEX64
    if _kind(first) != _kind(second):
        return max(first, second, key=_kind)
    if first.bits == second.bits:
        return DType.FLOAT32 if first.is_float else DType.INT16
    return first if first.bits > second.bits else second


def result_type(*operands: Scalar) -> DType:
    """The type of an element-wise result.

    Tensors with dimensions decide. Those of rank 0, and after them numbers, only have a say when
    they are of a higher kind, such as a float among integers.
    """
    tiers: tuple[list[DType], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, Tensor):
            tiers[0 if operand.shape else 1].append(operand.dtype)
        else:
            tiers[2].append(type_of_number(operand))
    types = [reduce(promote_types, tier) for tier in tiers if tier]
    highest = max(types, key=_kind)
    if highest.is_complex:  # it is as precise as the first tier that is not of integers
        return promote_types(next(each for each in types if _kind(each) > 1), DType.COMPLEX64)
    return highest


def type_of_number(number: Scalar) -> DType:
    """The type of a tensor that is made from a number."""
    if isinstance(number, Tensor):
        return (DType.BOOL, DType.INT64, DType.FLOAT32, DType.COMPLEX64)[_kind(number.dtype)]
    if isinstance(number, float):
        return DType.FLOAT32
    return DType.BOOL if isinstance(number, bool) else DType.INT64


def floating(dtype: DType) -> DType:
    """The type of a result that is a float even for integers."""
    return dtype if dtype.is_float else DType.FLOAT32


def accumulating(dtype: DType, asked: DType | None) -> DType:
    """The type of a sum or a product."""
    if asked is not None:
        return asked
    return dtype if dtype.is_float else DType.INT64


def for_arithmetic(operand: Scalar, dtype: DType) -> Operand:
    """`operand` in `dtype`. A scalar stays float32 beside narrower floats, which it may exceed."""
    is_scalar = not isinstance(operand, Tensor) or not operand.shape
    return cast(operand, DType.FLOAT32 if is_scalar and dtype.is_float else dtype)


def _kind(dtype: DType) -> int:
    is_inexact = dtype.is_float or dtype.is_composite
    return 2 + dtype.is_complex if is_inexact else int(dtype is not DType.BOOL)
