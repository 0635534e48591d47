"""Sliding windows over channels-last images: their geometry, pooling and depthwise convolution."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Shape
from vkdelegate.ir.push_constants import PushConstantDataInfo, pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels.launch import dividends_below, group_size, power_of_two_below
from vkdelegate.kernels.operands import dense_with_aligned_rows

_LONGEST_SPAN = 16  # of the pixels that a strip reads from one row, which it holds in registers


@dataclass(frozen=True)
class Window:
    """One entry for each of one to three dimensions. Padding is what precedes the image."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool = False

    @property
    def constants(self) -> dict[str, int]:
        """For `glsl/lib/window.glsl`."""
        fields = {
            "SIZE": self.size,
            "STRIDE": self.stride,
            "PADDING": self.padding,
            "DILATION": self.dilation,
        }
        named = {
            f"{name}_{axis}": value
            for name, values in fields.items()
            for axis, value in zip("XYZ", reversed(values), strict=False)
        }
        return named | {"VOLUME": len(self.size) == 3, "TRANSPOSED": self.transposed}


def image_sizes(x: Shape, result: Shape) -> list[PushConstantDataInfo]:
    return pushed(input_size=(1, 1, 1, *x)[-3:], output_size=(1, 1, 1, *result)[-3:])


def image_pieces(
    builder: Builder, x: Tensor, result: Tensor, window: Window
) -> Iterator[tuple[Tensor, Tensor, Window]]:
    """Cuts the work by image, then into bands, until both tensors fit a binding."""
    if builder.fits(x, result) or result.shape[:2] == (1, 1):
        yield x, result, window
    elif result.shape[0] > 1:
        for span in halves(result.shape[0]):
            yield from image_pieces(builder, x.narrow(0, *span), result.narrow(0, *span), window)
    else:
        stride, padding = window.stride[0], window.padding[0]
        reach = window.dilation[0] * (window.size[0] - 1)
        for start, length in halves(result.shape[1]):
            end = start + length - 1
            if window.transposed:
                first, last = (start + padding - reach) // stride, (end + padding) // stride
            else:
                first, last = start * stride - padding, end * stride - padding + reach
            first, last = (min(max(row, 0), x.shape[1] - 1) for row in (first, last))
            shift = start - first * stride if window.transposed else first - start * stride
            moved = replace(window, padding=(padding + shift, *window.padding[1:]))
            band = x.narrow(1, first, last - first + 1)
            yield from image_pieces(builder, band, result.narrow(1, start, length), moved)


def pool(builder: Builder, x: Tensor, size: Shape, window: Window, maximum: bool) -> Tensor:
    """The float32 maximum or sum of each window of `x`, a float [batch, *image, channels]."""
    return _slide(builder, "pool", x, size, window, {"MAXIMUM": maximum}, {})


def depthwise(builder: Builder, x: Tensor, weight: Tensor, size: Shape, window: Window) -> Tensor:
    """Convolves each channel of [batch, *image, channels] with a [*taps, channels] weight."""
    packed = builder.prepacked(dense_with_aligned_rows, weight, 4, False)
    return _slide(builder, "depthwise", x, size, window, {}, {"weight": packed})


def _slide(
    builder: Builder,
    shader: str,
    x: Tensor,
    size: Shape,
    window: Window,
    constants: dict[str, int],
    inputs: dict[str, Tensor],
) -> Tensor:
    channels, group = x.shape[-1], group_size(builder.features, 128)
    result = builder.empty((x.shape[0], *size, channels), DType.FLOAT32)
    if not builder.fits(x):
        x = builder.contiguous(x)
    for image, target, geometry in image_pieces(builder, x, result, window):
        pixels = prod(target.shape[:-1])
        invocations = pixels * ceil_div(channels, 4)
        source = builder.source(image, image.shape, image.rank - 1)
        for pieces in builder.pieces(0, source, sink_into(target, target.rank - 1)):
            step = Step(
                shader,
                ceil_div(invocations, group),
                {"GROUP_SIZE": group, **constants, **geometry.constants}
                | dividends_below(invocations),
                pushed(pixels=pixels, channels=channels)
                + image_sizes(image.shape[1:-1], target.shape[1:-1]),
                inputs,
                source=pieces[0],
                sink=pieces[1],
                source_reads=prod(window.size),
                flops=2 * target.numel * prod(window.size) if inputs else 0,
            )
            builder.add(_in_strips(builder, step, geometry, target) if inputs else step)
    return result


def _in_strips(builder: Builder, step: Step, window: Window, result: Tensor) -> Step:
    """The launch of glsl/depthwise_strips.comp in place of this one, if that suits the window."""
    features, tuning = builder.features, builder.tuning
    strip, height = tuning.depthwise_strip, prod(window.size[:-1])
    span = (strip - 1) * window.stride[-1] + window.size[-1]
    is_plain = len(window.size) < 3 and max(window.dilation) == 1 and not window.transposed
    if not is_plain or prod(window.size) < tuning.least_taps_for_strips or span > _LONGEST_SPAN:
        return step
    *lines, width, channels = result.shape
    teams = prod(lines) * ceil_div(width, strip) * ceil_div(channels, 4)
    is_idle = teams <= tuning.cores * tuning.most_strips_for_teams
    size = group_size(features, min(256, features.max_shared_bytes // (16 * strip)))
    team = min(height, 8) if is_idle else 1
    per_group = power_of_two_below(size // team) if team > 1 else min(size, 128)
    constants = {"GROUP_SIZE": per_group * team, "STRIP": strip, "TEAM_SIZE": team}
    return replace(
        step,
        shader="depthwise_strips",
        groups=ceil_div(teams, per_group),
        constants=step.constants
        | constants
        | dividends_below(max(teams + per_group, result.numel // channels)),
        source_reads=ceil_div(height * span, strip),
        variant=f"team {team}" * (team > 1),
    )
