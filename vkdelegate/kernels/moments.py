"""The statistics of a group norm over channels-last images, in one pass through them."""

from __future__ import annotations

from math import prod

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Expr, Position, as_float, call
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels.launch import team_constants, team_groups
from vkdelegate.kernels.rows import Reduction, reduce

_TEAM_SIZE = 8
_SHORTEST_STRIP, _LONGEST_STRIP = 64, 512  # longer sums would lose precision


def group_moments(builder: Builder, x: Tensor, groups: int) -> tuple[Tensor, Expr]:
    """The mean and the biased variance of [batch, *image, channels], as [batch, 1, groups, 1]."""
    images, *size, channels = x.shape
    pixels, quads = prod(size), images * ceil_div(channels, 4)
    filling = quads * pixels * _TEAM_SIZE // (builder.tuning.filling_invocations * 2)
    length = min(max(filling // _TEAM_SIZE * _TEAM_SIZE, _SHORTEST_STRIP), _LONGEST_STRIP)
    strips = ceil_div(pixels, length)
    partial = builder.empty((images, strips, 2, channels), DType.FLOAT32)
    constants = team_constants(builder.features, _TEAM_SIZE, interleaved=True)
    step = Step(
        "moments",
        team_groups(constants, quads * strips),
        constants,
        pushed(images=images, pixels=pixels, channels=channels, strips=strips, strip_length=length),
        source=builder.source(x, x.shape, x.rank - 1),
        sink=sink_into(partial, 3),
    )
    builder.add(step)

    grouped = partial.unflatten(3, (groups, channels // groups))
    means, squares = grouped.select(2, 0), grouped.select(2, 1)
    counts = as_float(call("minimum", pixels - Position(strips, 1, 4) * length, length))
    count = float(pixels * channels // groups)
    total = reduce(builder, means * counts, (1, 3), Reduction.SUM)
    mean = builder.compute(total / count, DType.FLOAT32)
    spread = squares + (means - mean) * (means - mean) * counts
    return mean, reduce(builder, spread, (1, 3), Reduction.SUM) / count
