"""Launches convolutions whose taps share one load of the image. See convolution_patches.comp."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Target
from vkdelegate.format.tuning import ProductTile
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Expr, Shape
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels import tiles
from vkdelegate.kernels.launch import dividends_below
from vkdelegate.kernels.operands import dense_with_aligned_rows
from vkdelegate.kernels.window import Window, image_pieces, image_sizes

_MOST_LOADS = 16  # chunks that an invocation holds in registers while the step before is multiplied


class Layer(NamedTuple):
    size: Shape  # of the result: images, and then two or three dimensions
    channels: int
    filters: int
    window: Window

    def steps(self, tile: ProductTile) -> int:
        return prod(self.window.size[:-2]) * self.channels // tile.k

    def tile_count(self, tile: ProductTile, width: int) -> int:
        *planes, rows, columns = self.size
        blocks = ceil_div(rows, tile.m // width) * ceil_div(columns, width)
        return prod(planes) * blocks * ceil_div(self.filters, tile.n)


def convolve(
    builder: Builder, x: Tensor, weight: Tensor, size: Shape, window: Window
) -> Tensor | None:
    """[batch, *image, in] by [out, *taps, in] in float16, or None if a plain product is faster."""
    layer = Layer((x.shape[0], *size), x.shape[-1], weight.shape[0], window)
    choice = _choose(layer, builder.target)
    if choice is None:
        return None
    tile, splits = choice
    x = dense_with_aligned_rows(builder, x, 8, True)
    filters = builder.prepacked(_by_step, weight, tile.k)
    result = builder.empty((*layer.size, layer.filters), DType.FLOAT32)
    for image, target, geometry in image_pieces(builder, x, result, window):
        piece = layer._replace(size=target.shape[:-1], window=geometry)
        _launch(builder, image, filters, target, piece, tile, splits)
    return result


def _by_step(builder: Builder, weight: Tensor, depth: int) -> Tensor:
    blocks = weight.unflatten(-1, (weight.shape[-1] // depth, depth)).move(-2, -4).move(0, -4)
    return dense_with_aligned_rows(builder, blocks, 8, True)


def _launch(
    builder: Builder,
    image: Tensor,
    filters: Tensor,
    result: Tensor,
    layer: Layer,
    tile: ProductTile,
    splits: int,
) -> None:
    assert builder.features.fragment
    width, split_length = builder.features.fragment.m, ceil_div(layer.steps(tile), splits)
    splits = ceil_div(layer.steps(tile), split_length)
    target = builder.empty((splits, *result.shape), DType.FLOAT32) if splits > 1 else result
    groups = layer.tile_count(tile, width) * splits
    constants = {
        "GROUP_SIZE": tile.workers * builder.features.subgroup_size,
        "TILE_ROWS": tile.m // width,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "CHANNELS": layer.channels,
        "SUBGROUPS_M": tile.workers_m,
        "SUBGROUPS_N": tile.workers_n,
    }
    planes = prod(layer.size[:-2])
    step = Step(
        "convolution_patches",
        groups,
        constants | layer.window.constants | dividends_below(groups),
        pushed(n=layer.filters, planes=planes, splits=splits, split_length=split_length)
        + image_sizes(image.shape[1:-1], layer.size[1:]),
        {"image": image, "filters": filters},
        sink=sink_into(target, target.rank - 1),
        variant=f"{tile.m}x{tile.n}x{tile.k}" + f" split {splits}" * (splits > 1),
        flops=2 * prod(layer.size) * filters.numel,
    )
    builder.add(step)
    if splits > 1:
        parts: list[Expr] = [target.select(0, split) for split in range(splits)]
        builder.write(result, sum(parts[1:], parts[0]))


@lru_cache(maxsize=1024)
def _choose(layer: Layer, target: Target) -> tuple[ProductTile, int] | None:
    window, pixels = layer.window, prod(layer.size)
    is_plain = len(window.size) > 1 and max(window.stride[-2:] + window.dilation[-2:]) == 1
    if not is_plain or window.transposed or prod(window.size[-2:]) == 1:
        return None
    depth, options = prod(window.size) * layer.channels, dict(_options(layer, target))
    filter_bytes = DType.FLOAT16.byte_size(layer.filters * depth)
    if not options or filter_bytes > target.features.max_binding_bytes:
        return None
    best = min(options, key=options.__getitem__)
    product = tiles.Problem(1, pixels, layer.filters, depth, True)
    rival = tiles.estimate(product, tiles.choose(product, target, True, False), target, True)
    return best if options[best] < rival else None


def _options(layer: Layer, target: Target) -> Iterator[tuple[tuple[ProductTile, int], float]]:
    """Each tile that fits and count of splits, with the microseconds that they should take."""
    features, tuning, (height, width) = target.features, target.tuning, layer.window.size[-2:]
    unit = features.fragment
    assert unit
    for given in tuning.patch_tiles:
        tile = tiles.scaled(given, unit)
        size, chunks = tile.workers * features.subgroup_size, tile.k // 8
        pixels = (tile.m // unit.m + height - 1) * (unit.m + width - 1)
        loads = pixels * chunks, tile.n * height * width * chunks
        operands = pixels * (chunks | 1) + tile.n * (height * width * chunks | 1)
        sums = tile.workers * unit.m * (tile.n // tile.workers_n // 4 + 2)
        if (
            layer.channels % tile.k
            or any((given.m % (16 * tile.workers_m), given.n % (16 * tile.workers_n), given.k % 16))
            or tile.workers_k > 1
            or size > features.max_invocations
            or 16 * max(operands, sums) > features.max_shared_bytes
            or sum(ceil_div(each, size) for each in loads) > _MOST_LOADS
        ):
            continue
        count, results = layer.tile_count(tile, unit.m), prod(layer.size) * layer.filters
        resident = tiles.resident_groups(tile, target, True)
        for splits in tuning.splits:
            fits = DType.FLOAT32.byte_size(splits * results) <= features.max_binding_bytes
            is_useful = splits <= layer.steps(tile) and splits * count <= 4 * tuning.cores
            if splits == 1 or (fits and is_useful):
                work = tiles.Work(
                    groups=count * splits,
                    steps=ceil_div(layer.steps(tile), splits),
                    loaded_bytes=16 * sum(loads),
                    products=tile.m * tile.n * tile.k * height * width,
                    results=tile.m * tile.n,
                    partial_sums=splits * results * (splits > 1),
                )
                yield (tile, splits), tiles.microseconds(work, resident, tuning.patch_costs, tuning)
