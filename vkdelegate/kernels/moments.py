"""The statistics of a group norm over channels-last images, in one pass through them."""

from __future__ import annotations

from math import prod

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels.launch import (
    power_of_two_above,
    team_constants,
    team_groups,
    with_subgroups,
)

_TEAM_SIZE = 8
_SHORTEST_STRIP, _LONGEST_STRIP = 64, 512  # longer sums would lose precision


def group_scales(builder: Builder, x: Tensor, groups: int, epsilon: float) -> Tensor:
    """What standardizes [batch, *image, channels], as [batch, scale or shift, group, channel]."""
    images, *size, channels = x.shape
    pixels, quads = prod(size), images * ceil_div(channels, 4)
    filling = quads * pixels * _TEAM_SIZE // (builder.tuning.filling_invocations * 2)
    length = min(max(filling // _TEAM_SIZE * _TEAM_SIZE, _SHORTEST_STRIP), _LONGEST_STRIP)
    strips = ceil_div(pixels, length)
    sizes = {"images": images, "pixels": pixels, "strips": strips, "strip_length": length}
    partial = builder.empty((images, strips, 2, channels), DType.FLOAT32)
    constants = team_constants(builder.features, _TEAM_SIZE, interleaved=True)
    step = Step(
        "moments",
        team_groups(constants, quads * strips),
        constants,
        pushed(channels=channels, **sizes),
        source=builder.source(x, x.shape, x.rank - 1),
        sink=sink_into(partial, 3),
    )
    builder.add(step)

    width = channels // groups
    result = builder.empty((images, 2, groups, width), DType.FLOAT32)
    constants = team_constants(builder.features, power_of_two_above(strips * width // 2))
    step = Step(
        with_subgroups("group_scales", builder.features),
        team_groups(constants, images * groups),
        constants,
        pushed(groups=groups, width=width, epsilon=float(epsilon), **sizes),
        {"moments": partial},
        sink=sink_into(result, 3),
    )
    builder.add(step)
    return result
