"""MobileNetV3-Large, from Howard et al., "Searching for MobileNetV3" (2019)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn


class Stage(NamedTuple):
    kernel: int
    expanded: int
    channels: int
    excites: bool
    activation: type[nn.Module]
    stride: int


LARGE = (
    Stage(3, 16, 16, False, nn.ReLU, 1),
    Stage(3, 64, 24, False, nn.ReLU, 2),
    Stage(3, 72, 24, False, nn.ReLU, 1),
    Stage(5, 72, 40, True, nn.ReLU, 2),
    *[Stage(5, 120, 40, True, nn.ReLU, 1)] * 2,
    Stage(3, 240, 80, False, nn.Hardswish, 2),
    Stage(3, 200, 80, False, nn.Hardswish, 1),
    *[Stage(3, 184, 80, False, nn.Hardswish, 1)] * 2,
    Stage(3, 480, 112, True, nn.Hardswish, 1),
    Stage(3, 672, 112, True, nn.Hardswish, 1),
    Stage(5, 672, 160, True, nn.Hardswish, 2),
    *[Stage(5, 960, 160, True, nn.Hardswish, 1)] * 2,
)


def convolution(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [layer, nn.BatchNorm2d(outputs)]


class SqueezeAndExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = -(-channels // 32) * 8
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, squeezed, 1),
            nn.ReLU(),
            nn.Conv2d(squeezed, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gate(x)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, stage: Stage) -> None:
        super().__init__()
        wide = stage.expanded
        self.is_residual = stage.stride == 1 and inputs == stage.channels
        self.layers = nn.Sequential(
            *([*convolution(inputs, wide), stage.activation(inplace=True)] * (wide != inputs)),
            *convolution(wide, wide, stage.kernel, stage.stride, groups=wide),
            stage.activation(inplace=True),
            *([SqueezeAndExcite(wide)] if stage.excites else []),
            *convolution(wide, stage.channels),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.layers(x) if self.is_residual else self.layers(x)


def mobilenet_v3(stages: Sequence[Stage] = LARGE, classes: int = 1000) -> nn.Module:
    widths = [16, *(stage.channels for stage in stages)]
    return nn.Sequential(
        *convolution(3, widths[0], 3, 2),
        nn.Hardswish(),
        *map(Bottleneck, widths, stages),
        *convolution(widths[-1], 6 * widths[-1]),
        nn.Hardswish(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6 * widths[-1], 8 * widths[-1]),
        nn.Hardswish(),
        nn.Dropout(0.2),
        nn.Linear(8 * widths[-1], classes),
    )
