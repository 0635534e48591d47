"""Affine quantization, as torchao and the PT2E flow write it: `(code - zero) * scale`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, as_expr, as_float, call, cast, clamp
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.ops.arguments import require
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_CODE_TYPES = (DType.INT8, DType.UINT8, DType.INT16, DType.INT32)


class _Blocks:
    """A tensor cut into blocks, each with its own parameters."""

    def __init__(self, builder: Builder, x: Tensor, block: Sequence[int]) -> None:
        # One block spans a whole dimension even if that is empty.
        cuts = [
            (1, 1) if size == length else (size, length) for size, length in zip(x.shape, block)
        ]
        require(
            len(block) == x.rank
            and all(length > 0 and size % length == 0 for size, length in cuts),
            f"blocks of {tuple(block)} do not tile the shape {x.shape}",
        )
        self._builder, self._shape = builder, x.shape
        self.counts = tuple(size // length for size, length in cuts)
        self.values = x
        self._grid: list[int] = []
        for count, length in zip(self.counts, block):
            if count > 1 and length > 1:
                self.values = self.values.unflatten(len(self._grid), (count, length))
                self._grid += [count, 1]
            else:
                self._grid.append(count)

    def spread(self, parameter: Tensor | float) -> Expr:
        """One number for each block, shaped to broadcast over `values`."""
        if isinstance(parameter, Tensor):
            return self._builder.reshape(parameter, self._grid)
        return as_expr(parameter)

    def range(self) -> tuple[Expr, Expr]:
        """Each block's least and greatest value, widened to hold zero."""
        inside = [dim for dim, count in enumerate(self._grid) if count == 1]
        low = reduce(self._builder, self.values, inside, Reduction.MINIMUM)
        high = reduce(self._builder, self.values, inside, Reduction.MAXIMUM)
        return call("minimum", low, 0.0), call("maximum", high, 0.0)

    def join(self, value: Expr, dtype: DType) -> Tensor:
        return self._builder.reshape(self._builder.compute(value, dtype), self._shape)


@operator("torchao::quantize_affine", traits=Trait.TAKES_CODES)
def quantize_affine(
    builder: Builder,
    x: Tensor,
    block: Sequence[int],
    scale: Tensor | float,
    zero: Tensor | int | None,
    dtype: DType,
    lowest: int | None,
    highest: int | None,
) -> Tensor:
    """Each step rounds as PyTorch's does, since the last bit can decide between two codes."""
    require(x.is_float, "it quantizes floats")
    blocks = _Blocks(builder, x, block)
    if isinstance(scale, Tensor):
        inverse = cast(call("true_divide", 1.0, blocks.spread(scale)), scale.dtype)
        arithmetic = x.dtype if x.dtype is scale.dtype else DType.FLOAT32
    else:
        inverse, arithmetic = as_expr(1.0 / scale), DType.FLOAT32
    steps = call("round", cast(blocks.values * inverse, arithmetic))
    if zero is not None:
        steps = cast(steps + blocks.spread(zero), arithmetic)
    return blocks.join(clamp(steps, *_limits(dtype, lowest, highest)), dtype)


@operator("torchao::dequantize_affine", traits=Trait.TAKES_CODES)
def dequantize_affine(
    builder: Builder,
    codes: Tensor,
    block: Sequence[int],
    scale: Tensor | float,
    zero: Tensor | int | None,
    code_type: DType,
    lowest: int | None,
    highest: int | None,
    dtype: DType | None,
) -> Tensor:
    require(codes.dtype in _CODE_TYPES, "its codes must be integers of up to 32 bits")
    blocks = _Blocks(builder, codes, block)
    steps = as_float(blocks.values)
    zero = zero if isinstance(zero, Tensor) else zero or None
    if zero is not None:
        steps -= blocks.spread(zero)
    return blocks.join(steps * blocks.spread(scale), DType.FLOAT32 if dtype is None else dtype)


@operator("torchao::choose_qparams_affine", traits=Trait.TAKES_CODES | Trait.SCALES)
def choose_qparams_affine(
    builder: Builder,
    x: Tensor,
    mapping: str,
    block: Sequence[int],
    dtype: DType,
    lowest: int | None,
    highest: int | None,
    epsilon: float | None,
    scale_type: DType | None,
    zero_type: DType | None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    require(x.is_float, "it quantizes floats")
    blocks = _Blocks(builder, x, block)
    (low, high), (lowest, highest) = blocks.range(), _limits(dtype, lowest, highest)
    if epsilon is None:
        epsilon = float(np.finfo(np.float16 if x.dtype is DType.FLOAT16 else np.float32).tiny)

    def quotient(a: Expr, b: Expr | float) -> Expr:
        return cast(call("true_divide", cast(a, x.dtype), b), x.dtype)

    zero = as_expr(int((highest + lowest + 1) / 2))
    if mapping == "SYMMETRIC":
        scale = quotient(call("maximum", -low, high), (highest - lowest) / 2)
    elif mapping == "SYMMETRIC_NO_CLIPPING_ERR":
        scale = call("maximum", quotient(low, lowest), quotient(high, highest))
    else:
        require(mapping == "ASYMMETRIC", f"the mapping {mapping} is unknown")
        scale = quotient(high - low, highest - lowest)
    scale = cast(call("maximum", scale, epsilon), x.dtype)
    if mapping == "ASYMMETRIC":
        zero = clamp(lowest - call("round", quotient(low, scale)), lowest, highest)
        zero_type = DType.INT32 if zero_type is None else zero_type

    shape = [
        count for count, length in zip(blocks.counts, block) if keepdim or count > 1 or length == 1
    ]
    scales = builder.compute(scale, x.dtype if scale_type is None else scale_type)
    zeros = builder.compute(zero, x.dtype if zero_type is None else zero_type, scale.shape)
    return builder.reshape(scales, shape), builder.reshape(zeros, shape)


@operator(
    "quantized_decomposed::quantize_per_tensor",
    "quantized_decomposed::quantize_per_tensor.tensor",
    traits=Trait.TAKES_CODES,
)
def quantize_per_tensor(
    builder: Builder,
    x: Tensor,
    scale: Tensor | float,
    zero: Tensor | int,
    lowest: int,
    highest: int,
    dtype: DType,
) -> Tensor:
    return quantize_affine(builder, x, x.shape, scale, zero, dtype, lowest, highest)


@operator(
    "quantized_decomposed::dequantize_per_tensor",
    "quantized_decomposed::dequantize_per_tensor.tensor",
    traits=Trait.TAKES_CODES,
)
def dequantize_per_tensor(
    builder: Builder,
    codes: Tensor,
    scale: Tensor | float,
    zero: Tensor | int,
    lowest: int,
    highest: int,
    code_type: DType,
    dtype: DType | None,
) -> Tensor:
    block = codes.shape
    return dequantize_affine(builder, codes, block, scale, zero, code_type, lowest, highest, dtype)


@operator("quantized_decomposed::quantize_per_channel", traits=Trait.TAKES_CODES)
def quantize_per_channel(
    builder: Builder,
    x: Tensor,
    scales: Tensor,
    zeros: Tensor,
    axis: int,
    lowest: int,
    highest: int,
    dtype: DType,
) -> Tensor:
    return quantize_affine(builder, x, _channel(x, axis), scales, zeros, dtype, lowest, highest)


@operator("quantized_decomposed::dequantize_per_channel", traits=Trait.TAKES_CODES)
def dequantize_per_channel(
    builder: Builder,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    axis: int,
    lowest: int,
    highest: int,
    code_type: DType,
    dtype: DType | None,
) -> Tensor:
    block = _channel(codes, axis)
    return dequantize_affine(
        builder, codes, block, scales, zeros, code_type, lowest, highest, dtype
    )


@operator("quantized_decomposed::choose_qparams.tensor", traits=Trait.TAKES_CODES | Trait.SCALES)
def choose_qparams(
    builder: Builder, x: Tensor, lowest: int, highest: int, epsilon: float, dtype: DType
) -> tuple[Tensor, Tensor]:
    """PyTorch widens the scale to float64, which adds nothing to it. Here it stays float32."""
    row, types = builder.reshape(x, (x.numel,)), (DType.FLOAT32, DType.INT64)
    return choose_qparams_affine(
        builder, row, "ASYMMETRIC", row.shape, dtype, lowest, highest, epsilon, *types, True
    )


def _channel(x: Tensor, axis: int) -> list[int]:
    return [1 if dim == wrap_dim(axis, x.rank) else size for dim, size in enumerate(x.shape)]


def _limits(dtype: DType, lowest: int | None, highest: int | None) -> tuple[int, int]:
    require(dtype in _CODE_TYPES, "its codes must be integers of up to 32 bits")
    limits = np.iinfo(dtype.numpy)
    return limits.min if lowest is None else lowest, limits.max if highest is None else highest
