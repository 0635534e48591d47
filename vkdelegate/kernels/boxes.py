"""Non-maximum suppression, and the pooling of regions."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels.launch import group_size

_BLOCK = 32  # boxes, whose bits make a word
_MOST_BLOCKS = 512  # of one launch
_MOST_BIT_BYTES = 32 << 20
_FLOPS_PER_PAIR = 20
MOST_ROUNDS = 1 << 15  # lavapipe ends any shader's loops after twice as many


def suppress(
    builder: Builder, boxes: Tensor, groups: Tensor, count: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """The positions of the boxes that no earlier kept one of their group overlaps, and how many.

    Only the first `count` boxes take part, and take time. The operands are contiguous.
    """
    blocks, size = ceil_div(boxes.shape[0], _BLOCK), group_size(builder.features, 512)
    room = min(_MOST_BIT_BYTES, builder.features.max_binding_bytes // 2) // (4 * _BLOCK)
    rounds = _BLOCK + ceil_div(blocks * _BLOCK, size)
    stride = max(min(_MOST_BLOCKS, blocks, room // blocks, MOST_ROUNDS // rounds), 1)
    kept, places = (builder.empty((n,), DType.INT32) for n in (1 + blocks, boxes.shape[0]))
    bits = builder.empty((stride * blocks * _BLOCK,), DType.INT32)  # each turn uses it again
    for first in range(0, blocks, stride):
        end, wide = min(first + stride, blocks), group_size(builder.features)
        words, span = (end - first) * end * _BLOCK, pushed(first_block=first, end_block=end)
        overlaps = Step(
            "box_overlaps",
            ceil_div(words, wide),
            {"GROUP_SIZE": wide},
            [*span, *pushed(threshold=threshold)],
            inputs={"boxes": boxes, "groups": groups, "count": count},
            outputs={"bits": bits},
            flops=words * _BLOCK // 2 * _FLOPS_PER_PAIR,
        )
        walk = Step(
            "suppress",
            1,
            {"GROUP_SIZE": size, "BLOCKS": _MOST_BLOCKS},
            span,
            inputs={"bits": bits, "count": count},
            outputs={"kept": kept, "places": places},
        )
        builder.add(overlaps)
        builder.add(walk)
    return places, kept.select(0, 0)


def pool_regions(
    builder: Builder, images: Tensor, regions: Tensor, bins: tuple[int, int], parts: int
) -> Tensor:
    """[part, region, y, x, channel], to be added up over the parts. See glsl/roi_align.comp."""
    _, channels, height, width = images.shape
    pixels = images.permute((0, 2, 3, 1))
    pixels = pixels if pixels.strides[-1] == 1 or channels == 1 else builder.copy(pixels)
    result = builder.empty((parts, regions.shape[0], *bins, channels), DType.FLOAT32)
    chains = builder.source(pixels, pixels.shape, 3, reserved=3), sink_into(result, 4, True)
    ((source, sink),) = builder.pieces(0, *chains)
    size = group_size(builder.features, 128)
    push = pushed(
        parts=parts,
        region_count=regions.shape[0],
        channels=channels,
        height=height,
        width=width,
        bins_down=bins[0],
        bins_across=bins[1],
    )
    step = Step(
        "roi_align",
        ceil_div(sink.rows * ceil_div(channels, 4), size),
        {"GROUP_SIZE": size},
        push,
        inputs={"regions": regions},
        source=source,
        sink=sink,
        source_reads=16,
        flops=64 * result.numel,
    )
    builder.add(step)
    return result
