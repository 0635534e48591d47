"""Asks an operator's lowering what it would produce, without a device."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Target
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.tensor import Storage, Tensor
from vkdelegate.ops.table import apply

# The weakest device, except that its bindings are as large as any device's can be.
_TARGET = Target().with_features(max_binding_bytes=1 << 31)


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


def probe(op: str, args: tuple[Any, ...]) -> list[TensorSpec | int | float | bool]:
    """The results of a call whose tensors are `TensorSpec`s. Raises `UnsupportedError`."""
    results = apply(Builder(_TARGET), op, [_with_tensors(argument) for argument in args])
    return [
        TensorSpec(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in results
    ]


def _with_tensors(argument: Any) -> Any:
    if isinstance(argument, TensorSpec):
        return Tensor(
            Storage(argument.dtype, prod(argument.shape)), argument.dtype, tuple(argument.shape)
        )
    return tuple(map(_with_tensors, argument)) if isinstance(argument, tuple | list) else argument
