"""Maximum, average and adaptive pooling in one to three dimensions. Results are channels-last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Operand, Position, Shape, as_float, call, clamp, where
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.kernels.window import Window, pool
from vkdelegate.ops.arguments import as_tensor, per_dimension, require
from vkdelegate.ops.table import operator

_MOST_SERIAL_TAPS = 256  # a larger window is better shared among invocations
_LOWEST_INTEGER = -(1 << 63)


@dataclass(frozen=True)
class _Pooling:
    """The windows over one [batch, *image, channels]. Without `window` they are adaptive."""

    image: Tensor
    size: Shape
    window: Window | None
    batched: bool

    @property
    def tap_dims(self) -> range:
        return range(self.image.rank, self.image.rank + len(self.size))

    def reduced(self, builder: Builder, reduction: Reduction) -> Tensor:
        """The sum or the maximum of each window, as [batch, *size, channels]."""
        image, window, maximum = self.image, self.window, reduction is Reduction.MAXIMUM
        if window and self.size == (1,) * len(self.size) and self._covers_image(window):
            return reduce(builder, image, range(1, image.rank - 1), reduction)
        if window and image.is_float and prod(window.size) <= _MOST_SERIAL_TAPS:
            return pool(builder, image, self.size, window, maximum)
        values, inside, _ = self.taps(builder)
        neutral = (-inf if image.is_float else _LOWEST_INTEGER) if maximum else 0
        return self.reduce_taps(builder, where(inside, values, neutral), reduction)

    def _covers_image(self, window: Window) -> bool:
        plain = not any(window.padding) and max(window.dilation) == 1
        return plain and window.size == self.image.shape[1:-1]

    def taps(self, builder: Builder) -> tuple[Expr, Operand, Operand]:
        """Over [batch, *size, channels, *taps]: each value, whether it counts, and its pixel."""
        image, rank = self.image, self.tap_dims.stop
        where_from: list[Expr] = [Position(image.shape[0], 0, rank)]
        inside: Operand = True
        pixel: Operand = 0
        for axis, length in enumerate(image.shape[1:-1]):
            start, end = self.span(axis, rank)
            if self.window:
                count, gap = self.window.size[axis], self.window.dilation[axis]
            else:
                count, gap = min(ceil_div(length, self.size[axis]) + 1, length), 1
            position = start + Position(count, self.tap_dims[axis], rank) * gap
            inside = (position >= 0) & (position < call("minimum", end, length)) & inside
            where_from.append(clamp(position, 0, length - 1))
            pixel = position + pixel * length
        where_from.append(Position(image.shape[-1], image.rank - 1, rank))
        return builder.take(image, where_from), inside, pixel

    def span(self, axis: int, rank: int) -> tuple[Expr, Expr]:
        """Where each window starts and ends along an axis. That may be outside the image."""
        size, length, window = self.size[axis], self.image.shape[axis + 1], self.window
        output = Position(size, axis + 1, rank)
        if window is None:
            return output * length // size, (output * length + (length + size - 1)) // size
        start = output * window.stride[axis] - window.padding[axis]
        return start, start + ((window.size[axis] - 1) * window.dilation[axis] + 1)

    def reduce_taps(self, builder: Builder, value: Expr, reduction: Reduction) -> Tensor:
        result = reduce(builder, value, self.tap_dims, reduction)
        return builder.reshape(result, result.shape[: self.image.rank])

    def deliver(self, builder: Builder, value: Expr, dtype: DType) -> Tensor:
        result = as_tensor(builder, value, dtype).move(-1, 1)
        return result if self.batched else result.select(0, 0)


def _as_image(x: Tensor, dims: int) -> Tensor:
    require(x.rank - dims in (1, 2), f"it takes channels of {dims} dimensions, or a batch of them")
    require(all(x.shape[-dims:]), "the image is empty")
    return (x if x.rank == dims + 2 else x.unsqueeze(0)).move(1, -1)


def _sliding(
    x: Tensor,
    dims: int,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> _Pooling:
    image = _as_image(x, dims)
    fields = [per_dimension(each, dims) for each in (kernel, stride or kernel, padding, dilation)]
    size = []
    for length, taps, step, pad, gap in zip(x.shape[-dims:], *fields, strict=True):
        require(min(taps, step, gap) > 0 <= pad, "the window's sizes must be positive")
        room = length + 2 * pad - gap * (taps - 1) - 1
        count = (ceil_div(room, step) if ceil_mode else room // step) + 1
        # The last window must start before the trailing padding.
        size.append(count - (ceil_mode and (count - 1) * step >= length + pad))
    require(min(size) > 0, f"an image of {x.shape[-dims:]} is too small for a window of {kernel}")
    window = Window(fields[0], fields[1], fields[2], fields[3])
    return _Pooling(image, tuple(size), window, x.rank == dims + 2)


def _adaptive(x: Tensor, dims: int, output_size: Sequence[int]) -> _Pooling:
    image, size = _as_image(x, dims), per_dimension(output_size, dims)
    require(min(size) > 0, "the output size must be positive")
    steps, rests = zip(*map(divmod, x.shape[-dims:], size), strict=True)
    window = None if any(rests) else Window(steps, steps, (0,) * dims, (1,) * dims)
    return _Pooling(image, size, window, x.rank == dims + 2)


def _maxima(builder: Builder, pooling: _Pooling) -> Tensor:
    best = pooling.reduced(builder, Reduction.MAXIMUM)
    return pooling.deliver(builder, best, pooling.image.dtype)


def _maxima_and_indices(builder: Builder, pooling: _Pooling) -> tuple[Tensor, Tensor]:
    maxima = _maxima(builder, pooling)
    if not builder.context.wanted[1]:
        return maxima, builder.empty(maxima.shape, DType.INT64)
    values, inside, pixel = pooling.taps(builder)
    # Not `maxima`, which may be stored in less precision than the image is.
    neutral = -inf if values.is_float else _LOWEST_INTEGER
    best = reduce(builder, where(inside, values, neutral), pooling.tap_dims, Reduction.MAXIMUM)
    # PyTorch picks the last NaN, or else the first maximum. One score ranks them in that order.
    first_best = where(call("equal", values, best), -1 - pixel, _LOWEST_INTEGER)
    score = where(call("not_equal", values, values), pixel, first_best)
    winner = pooling.reduce_taps(builder, where(inside, score, _LOWEST_INTEGER), Reduction.MAXIMUM)
    return maxima, pooling.deliver(builder, where(winner < 0, -1 - winner, winner), DType.INT64)


def _averages(
    builder: Builder, pooling: _Pooling, count_padding: bool = False, divisor: int | None = None
) -> Tensor:
    require(divisor != 0, "the divisor must not be zero")
    total = pooling.reduced(builder, Reduction.SUM)
    count = _window_sizes(pooling, count_padding) if divisor is None else divisor
    mean = total / as_float(count) if total.is_float else call("trunc_divide", total, count)
    return pooling.deliver(builder, mean, pooling.image.dtype)


def _window_sizes(pooling: _Pooling, count_padding: bool) -> Operand:
    count: Operand = 1
    window = pooling.window
    for axis, length in enumerate(pooling.image.shape[1:-1]):
        margin = window.padding[axis] if window and count_padding else 0
        if window and margin == window.padding[axis]:
            reach = (pooling.size[axis] - 1) * window.stride[axis] + window.size[axis]
            if reach <= length + 2 * margin:
                count = count * window.size[axis]
                continue
        start, end = pooling.span(axis, pooling.image.rank)
        count = (call("minimum", end, length + margin) - call("maximum", start, -margin)) * count
    return count


def _register(dims: int) -> None:
    @operator(f"max_pool{dims}d", whole=True)
    def max_pool(builder: Builder, x: Tensor, *window: Any) -> Tensor:
        return _maxima(builder, _sliding(x, dims, *window))

    @operator(f"max_pool{dims}d_with_indices")
    def max_pool_with_indices(builder: Builder, x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
        return _maxima_and_indices(builder, _sliding(x, dims, *window))

    @operator(f"avg_pool{dims}d")
    def avg_pool(
        builder: Builder,
        x: Tensor,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        ceil_mode: bool,
        count_padding: bool,
        divisor: int | None = None,
    ) -> Tensor:
        pooling = _sliding(x, dims, kernel, stride, padding, (1,), ceil_mode)
        return _averages(builder, pooling, count_padding, divisor)

    @operator(f"adaptive_avg_pool{dims}d", *([f"_adaptive_avg_pool{dims}d"] if dims > 1 else []))
    def adaptive_avg_pool(builder: Builder, x: Tensor, size: Sequence[int]) -> Tensor:
        return _averages(builder, _adaptive(x, dims, size))

    @operator(f"adaptive_max_pool{dims}d", whole=dims > 1)
    def adaptive_max_pool(
        builder: Builder, x: Tensor, size: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        return _maxima_and_indices(builder, _adaptive(x, dims, size))


for _dims in (1, 2, 3):
    _register(_dims)
