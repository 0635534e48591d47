"""Brings tensors into the form that kernels with vector loads need."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Shape, call, positions, where
from vkdelegate.ir.push_constants import PushConstantDataInfo
from vkdelegate.ir.tensor import Tensor, round_up


def is_half(tensor: Tensor) -> bool:
    return tensor.storage.dtype is DType.FLOAT16


def multiplies_in_half(builder: Builder, *operands: Tensor) -> bool:
    """Whether a product of these may, and can, run on cooperative matrices."""
    allowed = builder.context.half or all(map(is_half, operands))
    return allowed and builder.features.fragment is not None


def is_ready(tensor: Tensor, multiple: int, half: bool) -> bool:
    return tensor.has_aligned_rows(multiple) and (is_half(tensor) or not half)


def room_like(builder: Builder, shape: Shape, first: Tensor, *others: Tensor) -> Tensor:
    """For the elements of these tensors, stored as they are if they agree on that."""
    result = builder.empty(shape, first.dtype)
    if all(other.storage.dtype is first.storage.dtype for other in others):
        result.storage.store_like(first.storage)
    return result


def room_for(builder: Builder, tensor: Tensor, shape: Shape, half: bool) -> Tensor:
    """For a rearranged copy of `tensor`: float16 if that is, or if asked, and else float32."""
    result = builder.empty(shape, DType.FLOAT32)
    if is_half(tensor):
        result.storage.store_like(tensor.storage)
    elif half:
        result.storage.narrow()
    return result


def with_aligned_rows(builder: Builder, tensor: Tensor, multiple: int, half: bool) -> Tensor:
    """`tensor` with contiguous rows, padded with zeros to a multiple, and in float16 if asked."""
    if is_ready(tensor, multiple, half):
        return tensor
    *outer, length = tensor.shape
    result = room_for(builder, tensor, (*outer, round_up(length, multiple)), half)
    value: Expr = tensor
    if length % multiple:
        *indices, column = positions(result.shape)
        inside = builder.take(tensor, [*indices, call("minimum", column, length - 1)])
        value = where(column < length, inside, 0.0)
    builder.write(result, value)
    return result


def dense_with_aligned_rows(builder: Builder, tensor: Tensor, multiple: int, half: bool) -> Tensor:
    return builder.contiguous(with_aligned_rows(builder, tensor, multiple, half))


def stacked(builder: Builder, sizes: Shape, *parts: Tensor | None) -> Tensor:
    """The parts one below the other. A missing part is zeros."""
    first, *others = (part for part in parts if part is not None)
    result = room_like(builder, (sum(sizes), *first.shape[1:]), first, *others)
    for at, part in enumerate(parts):
        builder.write(result.narrow(0, sum(sizes[:at]), sizes[at]), 0 if part is None else part)
    return result


def interleaved(builder: Builder, *parts: Tensor) -> Tensor:
    """The rows of two parts in turn, or those of the two halves of one."""
    if len(parts) == 1:
        halves = parts[0].unflatten(0, (2, parts[0].shape[0] // 2))
        parts = halves.select(0, 0), halves.select(0, 1)
    rows, *rest = parts[0].shape
    result = room_like(builder, (2 * rows, *rest), *parts)
    for at, part in enumerate(parts):
        builder.write(result.narrow(0, at, rows, step=2), part)
    return result


def row_strides(name: str, tensor: Tensor) -> PushConstantDataInfo:
    """The strides of two batch dimensions and of the rows: those of the tensor's first column."""
    return PushConstantDataInfo(f"{name}_strides", tensor.select(3, 0), "strides")
