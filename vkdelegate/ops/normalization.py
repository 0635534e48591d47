"""Softmax and the norms."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, call, cast, where
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.kernels.moments import group_scales
from vkdelegate.kernels.rows import Normalization, Reduction, normalize, reduce
from vkdelegate.ops.arguments import along, as_tensor, require
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_Statistics = tuple[Tensor, Tensor, Tensor]  # the result, the means, and the inverse deviations
_LONGEST_ROW = 1 << 13  # beyond this, a row's work is better spread over many workgroups


def _softmax(
    builder: Builder, x: Tensor, dim: int, kind: Normalization, dtype: DType | None
) -> Tensor:
    dtype = x.dtype if dtype is None else dtype
    require(dtype.is_float, "softmax takes floats")
    dims = [wrap_dim(dim, x.rank)] if x.rank else []
    return as_tensor(builder, normalize(builder, cast(x, dtype), dims, kind), dtype)


@operator("_softmax", traits=Trait.BOUNDED)
def softmax(builder: Builder, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax(
        builder, x, dim, Normalization.SOFTMAX, DType.FLOAT32 if half_to_float else None
    )


@operator("_log_softmax")
def log_softmax(builder: Builder, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax(
        builder, x, dim, Normalization.LOG_SOFTMAX, DType.FLOAT32 if half_to_float else None
    )


@operator("_safe_softmax", whole=True, traits=Trait.BOUNDED)
def safe_softmax(builder: Builder, x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    return _softmax(builder, x, dim, Normalization.SAFE_SOFTMAX, dtype)


def _affine(value: Expr, weight: Tensor | None, bias: Tensor | None) -> Expr:
    value = value if weight is None else value * weight
    return value if bias is None else value + bias


def _trailing(x: Tensor, shape: Sequence[int]) -> range:
    require(
        x.is_float and x.shape[x.rank - len(shape) :] == tuple(shape),
        f"it normalizes floats that end in {shape}",
    )
    return range(x.rank - len(shape), x.rank)


def _moments(builder: Builder, x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Expr]:
    """The mean and the biased variance. Unless something reads them, they are never computed."""
    count = float(prod(x.shape[dim] for dim in dims))
    mean = builder.compute(reduce(builder, x, dims, Reduction.SUM) / count, DType.FLOAT32)
    deviation = x - mean
    return mean, reduce(builder, deviation * deviation, dims, Reduction.SUM) / count


def _standardize(
    builder: Builder,
    x: Tensor,
    dims: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> _Statistics:
    length = prod(x.shape[dim] for dim in dims)
    if length <= _LONGEST_ROW and not any(builder.context.wanted[1:]):
        value: Expr = normalize(builder, x, dims, Normalization.LAYER_NORM, epsilon)
        mean = scale = builder.empty(
            [1 if dim in dims else size for dim, size in enumerate(x.shape)], x.dtype
        )
    else:
        mean, variance = _moments(builder, x, dims)
        scale = builder.compute(call("rsqrt", variance + epsilon), DType.FLOAT32)
        value = (x - mean) * scale
    result, mean, scale = (
        as_tensor(builder, each, x.dtype) for each in (_affine(value, weight, bias), mean, scale)
    )
    return result, mean, scale


@operator("native_layer_norm", traits=Trait.BOUNDED)
def layer_norm(
    builder: Builder,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> _Statistics:
    return _standardize(builder, x, _trailing(x, shape), weight, bias, epsilon)


@operator("rms_norm", whole=True, traits=Trait.BOUNDED)
def rms_norm(
    builder: Builder, x: Tensor, shape: Sequence[int], weight: Tensor | None, epsilon: float | None
) -> Tensor:
    # PyTorch's default is the machine epsilon of the type that it computes in.
    unit = normalize(
        builder,
        x,
        _trailing(x, shape),
        Normalization.RMS_NORM,
        2.0**-23 if epsilon is None else epsilon,
    )
    return as_tensor(builder, _affine(unit, weight, None), x.dtype)


@operator("native_group_norm", traits=Trait.BOUNDED)
def group_norm(
    builder: Builder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    epsilon: float,
) -> _Statistics:
    require(x.is_float and x.rank >= 2 and groups > 0, "it normalizes floats in at least one group")
    grouped = x.unflatten(1, (groups, channels // groups))
    is_large = x.numel > batch * groups * _LONGEST_ROW and x.rank > 2
    if is_large and x.strides[1] == 1 and builder.fits(x) and not any(builder.context.wanted[1:]):
        unread = builder.empty((batch, groups), x.dtype)
        return _channels_last_group_norm(builder, x, weight, bias, groups, epsilon), unread, unread
    shape = (groups, channels // groups, *[1] * (x.rank - 2))
    weight, bias = (None if each is None else each.unflatten(0, shape) for each in (weight, bias))
    dims = [dim for dim in grouped.order if dim >= 2]
    result, mean, scale = _standardize(builder, grouped, dims, weight, bias, epsilon)
    return (
        builder.reshape(result, x.shape),
        builder.reshape(mean, (batch, groups)),
        builder.reshape(scale, (batch, groups)),
    )


def _channels_last_group_norm(
    builder: Builder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    epsilon: float,
) -> Tensor:
    """A group is scattered in short runs here, so both passes work on channels instead."""
    batch, channels, *size = x.shape
    plain = group_scales(builder, x.move(1, -1), groups, epsilon)
    split = (groups, channels // groups)
    weight, bias = (None if each is None else each.unflatten(0, split) for each in (weight, bias))
    folded = builder.empty((batch, 2, channels), DType.FLOAT32)
    scaled, is_scale = _affine(plain, weight, None), Position(2, 1, 4) < 1
    builder.write(folded.unflatten(2, split), where(is_scale, scaled, _affine(scaled, None, bias)))
    per_channel = folded.unflatten(2, (channels, *[1] * len(size)))
    return builder.compute(x * per_channel.select(1, 0) + per_channel.select(1, 1), x.dtype)


@operator("_native_batch_norm_legit.no_stats", traits=Trait.BOUNDED)
def batch_norm_from_batch(
    builder: Builder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> _Statistics:
    """What instance norm becomes, with the batch folded into the channels."""
    require(x.is_float and x.rank >= 2 and training, "it normalizes floats by their own statistics")
    weight, bias = (None if each is None else along(each, 1, x.rank) for each in (weight, bias))
    result, mean, scale = _standardize(
        builder, x, [dim for dim in x.order if dim != 1], weight, bias, epsilon
    )
    return result, builder.reshape(mean, x.shape[1:2]), builder.reshape(scale, x.shape[1:2])


@operator("_native_batch_norm_legit_no_training", traits=Trait.BOUNDED)
def batch_norm(
    builder: Builder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> _Statistics:
    require(x.is_float and x.rank >= 2, "it normalizes floats that have channels")
    folded = builder.prepacked(_scale_and_shift, weight, bias, mean, variance, epsilon)
    scale, shift = (along(folded.select(0, row), 1, x.rank) for row in (0, 1))
    nothing = builder.empty((0,), x.dtype)
    return builder.compute(x * scale + shift, x.dtype), nothing, nothing


def _scale_and_shift(
    builder: Builder,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
) -> Tensor:
    """Both in one tensor, so that they take one binding in a convolution's epilogue."""
    scale = _affine(call("rsqrt", variance + epsilon), weight, None)
    is_scale = Position(2, 0, 2) < 1
    return builder.compute(
        where(is_scale, scale, _affine(-mean * scale, None, bias)), DType.FLOAT32
    )
