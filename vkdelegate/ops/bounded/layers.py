"""Products and layers, on padded rows. Padding is zero for them, so it never overflows a half."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Position, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ir.unread import Bounded, Padded, Size, Unread, cut, holds_unread, is_same
from vkdelegate.ops.arguments import per_dimension
from vkdelegate.ops.bounded.numbers import calculate, ensure_that
from vkdelegate.ops.bounded.padding import (
    Extent,
    broadcast,
    common,
    extents,
    filled,
    fitted,
    sizes_of,
)
from vkdelegate.ops.bounded.table import Plain, only_if, rule
from vkdelegate.ops.matmul import matmul as product_of


def _factors(builder: Builder, a: Bounded, b: Bounded) -> tuple[Tensor, Tensor, list[Extent]]:
    """With the shape of their product."""
    left, right = extents(Padded.of(a)), extents(Padded.of(b))
    depths = left[-1], right[-2:][0]
    only_if((1, 1) not in depths or not holds_unread(depths))
    depth, batch = common(depths), broadcast([left[:-2], right[:-2]])
    rows, columns = left[-2:-1], right[1:][-1:]
    a, b = fitted(builder, a, [*batch, *rows, depth]), fitted(builder, b, [*batch, depth, *columns])
    return filled(builder, a, 0), filled(builder, b, 0), [*batch, *rows, *columns]


@rule("mm", "bmm", "mv", "dot", "matmul")
def matmul(builder: Builder, plain: Plain, a: Bounded, b: Bounded) -> Bounded:
    left, right, shape = _factors(builder, a, b)
    return cut(plain(left, right), sizes_of(shape))


@rule("addmm", "baddbmm", "addmv")
def addmm(
    builder: Builder, plain: Plain, bias: Bounded, a: Bounded, b: Bounded, *scales: float
) -> Bounded:
    only_if(not holds_unread(scales))
    left, right, shape = _factors(builder, a, b)
    return cut(plain(fitted(builder, bias, shape).tensor, left, right, *scales), sizes_of(shape))


@rule("fused::attention")
def written_out_attention(
    builder: Builder, plain: Plain, weights: Bounded, value: Bounded, *origins: Any
) -> Bounded:
    return matmul(builder, partial(product_of, builder), weights, value)


@rule("scaled_dot_product_attention")
def attention(builder: Builder, plain: Plain, *arguments: Any) -> Bounded:
    """The keys in the padding are masked."""
    (query, key, value), (mask, *options) = map(Padded.of, arguments[:3]), arguments[3:]
    only_if(not holds_unread(options) and query.rank == key.rank == value.rank)
    keys, last = extents(key)[-2], query.rank - 1
    for dim in {*query.dims, *key.dims, *value.dims} - {last - 1}:
        only_if(dim < last and all(is_same(x.sizes[dim], query.sizes[dim]) for x in (key, value)))
    only_if(keys != (1, 1) or last - 1 not in value.dims)
    value = fitted(builder, value, [keys, None])
    if mask is not None:
        mask = filled(builder, fitted(builder, mask, [*extents(query)[:-1], keys]), 0)
    if isinstance(keys[1], Unread):
        is_key = Position(keys[0]) < keys[1].tensor
        if mask is None or not mask.is_float:
            mask = builder.compute(is_key if mask is None else is_key & mask, DType.BOOL)
        else:
            mask = builder.compute(where(is_key, mask, -inf), mask.dtype)
    result = plain(*[filled(builder, x, 0) for x in (query, key, value)], mask, *options)
    return cut(result, [*query.sizes[:-1], value.sizes[-1]])


def _register(leading: Callable[..., int], *names: str) -> None:
    @rule(*names)
    def lower(builder: Builder, plain: Plain, x: Bounded, *options: Any) -> Any:
        """It treats each index into the first `leading` dimensions apart from the others."""
        only_if(not holds_unread(options))
        x = Padded.of(x)
        only_if(max(x.dims, default=-1) < leading(x.rank, *options))
        results = plain(filled(builder, x, 0), *options)
        return [
            cut(each, x.sizes) if each is not None and each.rank == x.rank else each
            for each in (results if isinstance(results, tuple | list) else [results])
        ]


def _all_but(count: int) -> Callable[..., int]:
    return lambda rank, *options: rank - count


_register(_all_but(1), "linear", "fused::linears", "fused::gate_linears", "fused::rms_norm")
_register(lambda rank, shape, *options: rank - len(shape), "native_layer_norm", "rms_norm")
_register(_all_but(3), "pixel_shuffle", "pixel_unshuffle")
_register(lambda rank, *options: rank, "tril", "triu")  # a corner of a triangle is one too
for _count in (1, 2, 3):
    _pools = "max_pool{}d max_pool{}d_with_indices avg_pool{}d adaptive_max_pool{}d"
    _pools += " adaptive_avg_pool{}d _adaptive_avg_pool{}d reflection_pad{}d replication_pad{}d"
    _names = [name.format(_count) for name in _pools.split()]
    _register(_all_but(_count), *[name for name in _names if name != "_adaptive_avg_pool1d"])
for _name in [
    "nearest1d",
    "nearest2d",
    "nearest3d",
    "linear1d",
    "bilinear2d",
    "trilinear3d",
    "bicubic2d",
]:
    _register(lambda *_: 2, f"upsample_{_name}", f"upsample_{_name}.vec")


@rule("_native_batch_norm_legit_no_training")
def batch_norm(builder: Builder, plain: Plain, x: Bounded, *options: Any) -> Any:
    x = Padded.of(x)
    only_if(not holds_unread(options) and 1 not in x.dims)
    result, *statistics = plain(x.tensor, *options)
    return cut(result, x.sizes), *statistics


@rule("native_group_norm")
def group_norm(builder: Builder, plain: Plain, x: Bounded, *options: Any) -> Any:
    x, (weight, bias, _, *rest) = Padded.of(x), options
    only_if(x.dims in ([], [0]) and not holds_unread((weight, bias, rest)))
    results = plain(x.tensor, weight, bias, x.tensor.shape[0], *rest)
    return [cut(each, [x.sizes[0], *each.shape[1:]]) for each in results]


@rule("convolution")
def convolution(builder: Builder, plain: Plain, x: Bounded, weight: Any, *options: Any) -> Bounded:
    """Zeros beyond the true end of an image are just what its own padding would be."""
    x, of = Padded.of(x), partial(calculate, builder)
    only_if(not holds_unread((weight, options)) and x.rank == weight.rank and 1 not in x.dims)
    _, stride, padding, dilation, is_transposed, more, _ = options
    steps, edges, gaps, extras = (
        per_dimension(each, x.rank - 2) for each in (stride, padding, dilation, more)
    )
    sizes: list[Size] = list(x.sizes)
    for at, dim in [(dim - 2, dim) for dim in x.dims if dim]:
        reach = gaps[at] * (weight.shape[dim] - 1) + 1 - 2 * edges[at]
        problem = "a size that depends on data is too small for a convolution"
        ensure_that(builder, "gt", sizes[dim], 0, problem)
        if is_transposed:
            sizes[dim] = of("add", of("mul", sizes[dim], steps[at]), reach + extras[at] - steps[at])
        else:
            sizes[dim] = of("floordiv", of("add", sizes[dim], steps[at] - reach), steps[at])
        ensure_that(builder, "gt", sizes[dim], 0, problem)
    return cut(plain(filled(builder, x, 0), weight, *options), sizes)


@rule("grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(builder: Builder, plain: Plain, x: Any, grid: Bounded, *options: Any) -> Bounded:
    grid = Padded.of(grid)
    only_if(not holds_unread((x, options, grid.sizes[0], grid.sizes[-1])))
    return cut(plain(x, filled(builder, grid, 0), *options), [*x.shape[:2], *grid.sizes[1:-1]])


@rule("_cdist_forward")
def distances(builder: Builder, plain: Plain, a: Bounded, b: Bounded, *options: Any) -> Bounded:
    a, b = Padded.of(a), Padded.of(b)
    only_if(not holds_unread(options) and all(x.dims in ([], [x.rank - 2]) for x in (a, b)))
    result = plain(a.tensor, b.tensor, *options)
    return cut(result, [*result.shape[:-2], a.sizes[-2], b.sizes[-2]])


@rule("searchsorted.Tensor")
def searchsorted(builder: Builder, plain: Plain, row: Any, x: Bounded, *options: Any) -> Bounded:
    x = Padded.of(x)
    only_if(not holds_unread((row, options)) and row.rank == 1)
    return cut(plain(row, x.tensor, *options), x.sizes)


@rule("bucketize.Tensor")
def bucketize(builder: Builder, plain: Plain, x: Bounded, row: Any, *options: Any) -> Bounded:
    return searchsorted(builder, lambda a, b, *rest: plain(b, a, *rest), row, x, *options)
