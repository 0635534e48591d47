"""torchvision's operators for detectors."""

from __future__ import annotations

from typing import Any

import numpy as np

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Operand, Position, as_float, call, clamp, where
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.ir.unread import Bounded, NeedsHost, Padded, cut, holds_unread, operand
from vkdelegate.kernels.boxes import MOST_ROUNDS, pool_regions, suppress
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.kernels.sort import argsort, pick
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.arithmetic import quotient
from vkdelegate.ops.bounded.numbers import count
from vkdelegate.ops.bounded.padding import extents, filled, fitted, sorting_last
from vkdelegate.ops.bounded.table import TOO_LARGE, Plain, only_if, rule, take_unread
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_MOST_PADDED_BOXES = 1 << 16  # launches grow with the square of that


@operator("torchvision::nms", traits=Trait.MAGNIFIES)
def nms(builder: Builder, boxes: Bounded, scores: Bounded, threshold: Any) -> Bounded:
    return batched_nms(builder, boxes, scores, None, threshold)


@operator("vkdelegate::batched_nms", traits=Trait.MAGNIFIES)
def batched_nms(
    builder: Builder, boxes: Bounded, scores: Bounded, groups: Bounded | None, threshold: Any
) -> Bounded:
    """Boxes of equal scores keep their order."""
    only_if(not holds_unread(threshold))
    scores = Padded.of(scores)
    require(scores.rank == 1, "the scores must be a vector")
    length, size = row = extents(scores)[0]
    corners = fitted(builder, boxes, [row, (4, 4)]).tensor
    require(corners.shape == (length, 4), "it needs four coordinates for each score")
    require(corners.is_float, "the coordinates must be floats")
    if not length:
        return builder.empty((0,), DType.INT64)
    if scores.dims and length > _MOST_PADDED_BOXES:
        raise NeedsHost(TOO_LARGE)
    order = argsort(builder, sorting_last(builder, scores, 0, True), length, descending=True)
    ordered = builder.take(corners, [order.unsqueeze(1), Position(4)])
    kinds: Operand = 0
    if groups is not None:
        labels = fitted(builder, groups, [row]).tensor
        require(labels.shape == (length,), "it needs a group for each score")
        kinds = builder.take(labels, [order])
        kinds = call("sort_key", kinds) if labels.is_float else kinds
    places, total = suppress(
        builder,
        builder.compute(ordered, DType.FLOAT32, order=(0, 1)),
        builder.compute(kinds, DType.INT64, (length,)),
        builder.compute(clamp(operand(size), 0, length), DType.INT32),
        _rounded_down(threshold),
    )
    kept = pick(builder, order, where(Position(length) < total, places, 0))
    return cut(kept, [count(builder, total, length)])


def _rounded_down(threshold: float) -> float:
    """The float32 that another exceeds just when it exceeds this double."""
    near = np.float32(min(max(threshold, -2.0), 2.0))
    return float(np.nextafter(near, np.float32(-2)) if float(near) > threshold else near)


@operator("torchvision::roi_align", traits=Trait.SAMPLES | Trait.TAKES_SIZES)
def roi_align(
    builder: Builder,
    images: Tensor,
    rois: Tensor,
    scale: float,
    bins_down: int,
    bins_across: int,
    samples: int,
    aligned: bool,
) -> Tensor:
    require(images.rank == 4 and images.is_float, "it takes a batch of images of floats")
    require(rois.shape[1:] == (5,) and rois.is_float, "a region is an image's number and a box")
    batch, channels, height, width = images.shape
    shape = rois.shape[0], channels, bins_down, bins_across
    if 0 in shape:
        return builder.empty(shape, images.dtype)
    require(images.numel, "there is no pixel to sample")

    # As [region, y or x, field]. A region gives x before y.
    axis, field = Position(2, 1, 3), Position(4)
    start, end = (
        as_float(builder.take(rois, [Position(shape[0], 0, 3), last - axis])) * float(scale)
        - 0.5 * aligned
        for last in (2, 4)
    )
    side = end - start if aligned else call("maximum", end - start, 1.0)
    step = quotient(side, where(axis, float(bins_across), float(bins_down)))
    needed = samples if samples > 0 else call("maximum", call("ceil", step), 0.0)
    turns = builder.compute(needed, DType.FLOAT32, (shape[0], 2, 1))

    # A region may be three times as wide and as high as its image.
    usual = ceil_div(3 * height, bins_down), ceil_div(3 * width, bins_across)
    down, across = (samples, samples) if samples > 0 else usual
    parts = ceil_div(down, max(MOST_ROUNDS // (across + 1), 1))
    rounds = call("ceil", turns.narrow(1, 0, 1) / parts) * (turns.narrow(1, 1, 1) + 1)
    image = call("to_long", rois.narrow(1, 0, 1).unsqueeze(1))
    image = builder.checked(image, (image >= 0) & (image < batch), "a region names no image")
    is_sane = builder.checked(1, rounds <= MOST_ROUNDS + 1, "a region is far larger than its image")
    fields = where(field < 2, where(field, start, image), where(field < 3, step, turns))
    regions = builder.compute(where(is_sane, fields, 0.0), DType.FLOAT32, order=range(3))

    pooled = pool_regions(builder, images, regions, (bins_down, bins_across), parts)
    total = pooled if parts == 1 else reduce(builder, pooled, [0], Reduction.SUM)
    return as_tensor(builder, total.select(0, 0).permute((0, 3, 1, 2)), images.dtype)


@rule("torchvision::roi_align")
def of_padded(builder: Builder, plain: Plain, images: Any, rois: Bounded, *options: Any) -> Bounded:
    rois = Padded.of(rois)
    only_if(not holds_unread((images, options)) and 1 not in rois.dims and images.numel)
    result = plain(images, filled(builder, rois, 0), *options)
    return cut(result, [rois.sizes[0], *result.shape[1:]])


take_unread("torchvision::nms", "vkdelegate::batched_nms")
