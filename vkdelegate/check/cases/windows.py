"""Convolution and pooling."""

from __future__ import annotations

import numpy as np

from vkdelegate.check import answers
from vkdelegate.check.sketch import Array, Sketch
from vkdelegate.check.table import case


@case(tiled=True, tuning={"splits": (1,)})
@case(tiled=True, tuning={"splits": (1,)}, half=True)
def convolution(s: Sketch) -> None:
    image, filters, bias = s.floats(2, 40, 17, 19), s.floats(72, 40, 3, 3), s.floats(72)
    operands = s.input(image), s.weight(filters), s.weight(bias)
    result = s.call("aten.convolution", *operands, (2, 2), (1, 1), (1, 1), False, (0, 0), 1)
    expected = answers.convolution(image, filters, 2) + bias[:, None, None]
    s.expect(s.call("aten.relu", result), np.maximum(expected, 0))


@case(tuning={"least_winograd_channels": 0, "least_winograd_blocks": 0})
@case(tiled=True, tuning={"splits": (1,), "window_load_microseconds": 1e3}, half=True)
def unstrided_convolution(s: Sketch) -> None:
    image, filters = s.floats(2, 32, 19, 21), s.floats(72, 32, 3, 3)
    operands = s.input(image), s.weight(filters), None
    result = s.call("aten.convolution", *operands, (1, 1), (1, 1), (1, 1), False, (0, 0), 1)
    s.expect(result, answers.convolution(image, filters, 1))


@case(tuning={"least_doubled_products": 0}, half=True)
def doubled_convolution(s: Sketch) -> None:
    image, filters = s.floats(2, 16, 9, 11), s.floats(40, 16, 3, 3)
    large = s.call("aten.upsample_nearest2d", s.input(image), (18, 22), None, None)
    geometry = (1, 1), (1, 1), (1, 1), False, (0, 0), 1
    result = s.call("aten.convolution", large, s.weight(filters), None, *geometry)
    s.expect(result, answers.convolution(image.repeat(2, 2).repeat(2, 3), filters, 1))


@case()
@case(half=True)
def depthwise_convolution(s: Sketch) -> None:
    image, filters = s.floats(2, 24, 17, 19), s.floats(24, 1, 3, 3)
    operands = s.input(image), s.weight(filters), None
    result = s.call("aten.convolution", *operands, (1, 1), (1, 1), (1, 1), False, (0, 0), 24)
    s.expect(result, (answers.windows(image, 3, 1) * filters[:, None]).sum((-2, -1)))


@case(tuning={"most_strips_for_teams": 0})
@case(tuning={"most_strips_for_teams": 1 << 20}, half=True)
def depthwise_strips(s: Sketch) -> None:
    image, filters = s.floats(2, 24, 11, 13), s.floats(24, 1, 7, 7)
    operands = s.input(image), s.weight(filters), None
    result = s.call("aten.convolution", *operands, (1, 1), (3, 3), (1, 1), False, (0, 0), 24)
    s.expect(result, (answers.windows(image, 7, 1) * filters[:, None]).sum((-2, -1)))


def pool(s: Sketch, image: Array) -> None:
    given, window = s.input(image), ((3, 3), (2, 2), (1, 1))
    largest = answers.windows(image, 3, 2, -np.inf).max((-2, -1))
    s.expect(s.call("aten.max_pool2d", given, *window, (1, 1), False), largest, tolerance=0)
    mean = answers.windows(image, 3, 2).mean((-2, -1))
    s.expect(s.call("aten.avg_pool2d", given, *window, False, True, None), mean)


@case()
def pooling(s: Sketch) -> None:
    pool(s, -np.abs(s.floats(2, 6, 17, 19)))  # below any padding of zeros


@case(finite=False)
def pooling_of_infinities(s: Sketch) -> None:
    image = s.floats(2, 6, 17, 19)
    image[0, 0], image[0, 1, 4, 4], image[1, 2, 7, 7] = -np.inf, np.inf, np.nan
    pool(s, image)
