"""Conversions between types, and tensors that are made from numbers.

What the schemas hold after the type (layout, device, memory format) means nothing here.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Position, as_float, call, cast, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.promotion import Scalar, result_type, type_of_number
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


@operator("_to_copy")
def convert(builder: Builder, x: Tensor, dtype: DType | None, *placement: object) -> Tensor:
    return x if dtype is None else as_tensor(builder, x, dtype)


@operator("_local_scalar_dense")
def item(builder: Builder, x: Tensor) -> Tensor:
    """Where the graph declares a number, lowering makes an unread one of this."""
    return builder.reshape(x, ())


@operator("full")
def full(
    builder: Builder, shape: Sequence[int], value: Scalar, dtype: DType | None, *placement: object
) -> Tensor:
    return builder.compute(value, type_of_number(value) if dtype is None else dtype, shape)


@operator("full_like", "fill.Scalar", "fill.Tensor")
def full_like(
    builder: Builder, x: Tensor, value: Scalar, dtype: DType | None = None, *placement: object
) -> Tensor:
    return new_full(builder, x, x.shape, value, dtype)


@operator("new_full")
def new_full(
    builder: Builder,
    x: Tensor,
    shape: Sequence[int],
    value: Scalar,
    dtype: DType | None,
    *placement: object,
) -> Tensor:
    return builder.compute(value, x.dtype if dtype is None else dtype, shape)


@operator("scalar_tensor")
def scalar_tensor(
    builder: Builder, value: Scalar, dtype: DType | None, *placement: object
) -> Tensor:
    return builder.compute(value, DType.FLOAT32 if dtype is None else dtype, ())


def _register_fills(name: str, value: float, *plain_names: str) -> None:
    @operator(*plain_names)
    def plain(builder: Builder, shape: Sequence[int], dtype: DType | None, *rest: object) -> Tensor:
        return full(builder, shape, value, dtype)

    @operator(f"{name}_like")
    def like(builder: Builder, x: Tensor, dtype: DType | None, *rest: object) -> Tensor:
        return full_like(builder, x, value, dtype)

    @operator(f"new_{name}")
    def new(
        builder: Builder, x: Tensor, shape: Sequence[int], dtype: DType | None, *rest: object
    ) -> Tensor:
        return new_full(builder, x, shape, value, dtype)


_register_fills("ones", 1.0, "ones")
_register_fills("zeros", 0.0, "zeros")
_register_fills("empty", 0.0, "empty.memory_format")  # so that equal inputs give equal bits


@operator("empty_strided", "empty_permuted")
def empty_in_layout(
    builder: Builder, shape: Sequence[int], layout: object, dtype: DType | None, *placement: object
) -> Tensor:
    return full(builder, shape, 0.0, dtype)


@operator("arange.start_step", traits=Trait.GROWS)
def arange(
    builder: Builder, start: float, end: float, step: float, dtype: DType | None, *placement: object
) -> Tensor:
    require(
        not any(isinstance(each, Tensor) for each in (start, end, step)),
        "its length depends on a tensor's value",
    )
    require(math.isfinite(end - start), "its bounds must be finite")
    require(step and (end - start) * step >= 0, f"steps of {step} never reach {end} from {start}")
    dtype = result_type(start, end, step, 0) if dtype is None else dtype
    are_whole = all(isinstance(each, int) for each in (start, end, step))
    count = int(-((start - end) // step)) if are_whole else math.ceil((end - start) / step)
    if not dtype.is_float or (start == int(start) and step == int(step) and abs(end) < 2**62):
        start, step = int(start), int(step)
    steps = Position(count) if step == 1 else Position(count) * step
    return builder.compute(steps + start, dtype)


@operator("arange.start", traits=Trait.GROWS)
def arange_from(
    builder: Builder, start: float, end: float, dtype: DType | None, *placement: object
) -> Tensor:
    return arange(builder, start, end, 1, dtype)


@operator("arange", traits=Trait.GROWS)
def arange_to(builder: Builder, end: float, dtype: DType | None, *placement: object) -> Tensor:
    return arange(builder, 0, end, 1, dtype)


@operator("linspace", traits=Trait.GROWS)
def linspace(
    builder: Builder,
    start: Scalar,
    end: Scalar,
    count: int,
    dtype: DType | None,
    *placement: object,
) -> Tensor:
    dtype = DType.FLOAT32 if dtype is None else dtype
    first, last = (as_float(each if dtype.is_float else cast(each, dtype)) for each in (start, end))
    step, at = call("true_divide", last - first, max(count - 1, 1)), Position(count)
    # Each half counts from its own end, so that both ends are exact.
    value = where(at < max(count // 2, 1), first + step * at, last - step * (count - 1 - at))
    return builder.compute(value, dtype)
