"""Fourier transforms, their frequencies, and the sum of overlapping frames."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, call, clamp, positions, where
from vkdelegate.ir.tensor import Tensor, ceil_div, wrap_dim
from vkdelegate.kernels import fft
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.ops import composite
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.table import apply, operator
from vkdelegate.ops.traits import Trait

_MOST_ADDED_FRAMES = 8  # by an expression, which fuses with what follows


def _transform(name: str) -> Callable[[Callable[..., Tensor]], None]:
    """Neither its operand nor its result is rounded to half: a weak tone would drown in that."""

    def register(lower: Callable[..., Tensor]) -> None:
        @operator(name, traits=Trait.MAGNIFIES | Trait.GROWS | Trait.TAKES_ANY_TYPE)
        def checked(builder: Builder, x: Tensor, dims: Sequence[int], *options: Any) -> Any:
            if x.dtype.is_double:
                return composite.in_float32(builder, f"aten.{name}", (x, dims, *options))
            wanted = DType.FLOAT32 if name == "_fft_r2c" else DType.COMPLEX64
            require(x.dtype is wanted, f"it takes {wanted}")
            dims = [wrap_dim(dim, x.rank) for dim in dims]
            require(all(x.shape[dim] for dim in dims), "an empty signal has no spectrum")
            return lower(builder, x, dims, *options)

    return register


def _scale(normalization: int, sizes: Sequence[int]) -> float:
    """ATen's codes are 0 for none, 1 for the root of the length, and 2 for the length."""
    return float(prod(sizes) ** (-normalization / 2))


def _along_each(
    builder: Builder, pairs: Tensor, dims: Sequence[int], inverse: bool, normalization: int
) -> Tensor:
    for dim in dims:
        scale = _scale(normalization, [pairs.shape[dim]])
        pairs = fft.transform(builder, pairs.move(dim, -2), inverse, scale).move(-2, dim)
    return pairs


@_transform("_fft_c2c")
def complex_to_complex(
    builder: Builder, z: Tensor, dims: Sequence[int], normalization: int, forward: bool
) -> Tensor:
    return Tensor.from_pairs(_along_each(builder, z.pairs, dims[::-1], not forward, normalization))


@_transform("_fft_r2c")
def real_to_complex(
    builder: Builder, x: Tensor, dims: Sequence[int], normalization: int, one_sided: bool
) -> Tensor:
    *others, last = dims
    half = fft.transform_real(builder, x.move(last, -1), _scale(normalization, [x.shape[last]]))
    pairs = half if one_sided else fft.mirrored(builder, half, x.shape[last])
    return Tensor.from_pairs(
        _along_each(builder, pairs.move(-2, last), others, False, normalization)
    )


@_transform("_fft_c2r")
def complex_to_real(
    builder: Builder, z: Tensor, dims: Sequence[int], normalization: int, length: int
) -> Tensor:
    *others, last = dims
    require(length > 0, "an empty signal has no spectrum")
    half = _along_each(
        builder, z.narrow(last, 0, length // 2 + 1).pairs, others, True, normalization
    )
    signal = fft.invert_to_real(
        builder, half.move(last, -2), length, _scale(normalization, [length])
    )
    return signal.move(-1, last)


def _frequencies(
    builder: Builder, cycles: Expr, length: int, spacing: float, dtype: DType | None
) -> Any:
    require(length * spacing, "it takes a length and a spacing that are not zero")
    dtype = DType.FLOAT32 if dtype is None else dtype
    whole = composite.convert(builder, builder.compute(cycles, DType.INT64), dtype)
    return apply(builder, "aten.mul.Scalar", (whole, 1 / (length * spacing)))


@operator("fft_fftfreq", traits=Trait.GROWS | Trait.TAKES_ANY_TYPE)
def frequencies(
    builder: Builder, length: int, spacing: float, dtype: DType | None, *placement: object
) -> Any:
    at = Position(length)
    return _frequencies(builder, where(2 * at < length, at, at - length), length, spacing, dtype)


@operator("fft_rfftfreq", traits=Trait.GROWS | Trait.TAKES_ANY_TYPE)
def real_frequencies(
    builder: Builder, length: int, spacing: float, dtype: DType | None, *placement: object
) -> Any:
    return _frequencies(builder, Position(length // 2 + 1), length, spacing, dtype)


@operator("unfold_backward", whole=True, traits=Trait.GROWS)
def overlap_add(
    builder: Builder, frames: Tensor, shape: Sequence[int], dim: int, size: int, step: int
) -> Tensor:
    """How `istft` joins its frames. Each sample sums those that cover it, so no two stores meet."""
    require(shape and size > 0 and step > 0, "it takes frames along a dimension")
    dim, layers = wrap_dim(dim, len(shape)), ceil_div(size, step)
    frames = frames.expand((*shape[:dim], frames.shape[dim], *shape[dim + 1 :], size))

    def share(at: list[Expr], layer: Expr | int) -> Expr:
        latest = at[dim] // step
        frame, within = latest - layer, at[dim] - (latest - layer) * step
        nearest = clamp(frame, 0, frames.shape[dim] - 1)
        place = [*at[:dim], nearest, *at[dim + 1 :], call("minimum", within, size - 1)]
        return where(
            call("equal", frame, nearest) & (within < size), builder.take(frames, place), 0
        )

    if layers <= _MOST_ADDED_FRAMES:
        first, *others = (share(positions(tuple(shape)), layer) for layer in range(layers))
        return builder.compute(sum(others, first), frames.dtype)
    *at, layer = positions((*shape, layers))
    total = reduce(builder, share(at, layer), [len(shape)], Reduction.SUM)
    return as_tensor(builder, total.select(-1, 0), frames.dtype)
