"""Asks an operator's lowering what it would produce, without a device."""

from __future__ import annotations

from typing import Any, NamedTuple

from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Target
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ir.unread import Padded, Unread
from vkdelegate.ops.table import apply

# The weakest device, except that its bindings are as large as any device's can be.
_TARGET = Target().with_features(max_binding_bytes=1 << 31)

UNREAD = -1  # stands for a size that depends on data


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


def probe(op: str, args: tuple[Any, ...]) -> list[TensorSpec | int | float | bool]:
    """The results of a call whose tensors are `TensorSpec`s. Raises `UnsupportedError`."""
    results = apply(Builder(_TARGET), op, [_with_tensors(argument) for argument in args])
    return list(map(_spec, results))


def _spec(result: Any) -> Any:
    if isinstance(result, Padded):
        shape = [UNREAD if isinstance(size, Unread) else size for size in result.sizes]
        return TensorSpec(tuple(shape), result.tensor.dtype)
    return TensorSpec(result.shape, result.dtype) if isinstance(result, Tensor) else result


def is_rounded(op: str, args: tuple[Any, ...]) -> bool:
    """Whether the call would be computed in float32, though PyTorch does it in float64."""
    builder = Builder(_TARGET)
    apply(builder, op, [_with_tensors(argument) for argument in args])
    return builder.work.rounds_float64


def _with_tensors(argument: Any) -> Any:
    if isinstance(argument, TensorSpec):
        return Tensor.allocate(argument.dtype, tuple(argument.shape))
    return tuple(map(_with_tensors, argument)) if isinstance(argument, tuple | list) else argument
