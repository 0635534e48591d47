"""What all rules do with padded tensors: fill their padding, and make their sizes agree."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from math import inf, nan
from operator import and_

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Operand, Position, call, cast, positions, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ir.unread import Bounded, NeedsHost, Padded, Size, Unread, bounds, operand
from vkdelegate.ops.bounded.numbers import ensure_that
from vkdelegate.ops.bounded.table import MOST_PADDED_ELEMENTS, TOO_LARGE

Extent = tuple[int, Size]  # of one dimension: its length with the padding, and its true size


def extents(x: Padded) -> list[Extent]:
    return list(zip(x.tensor.shape, x.sizes, strict=True))


def room_for(builder: Builder, size: Size) -> int:
    """The length of a new dimension of this size."""
    most = bounds(size)[1]
    if most > MOST_PADDED_ELEMENTS:
        raise NeedsHost(TOO_LARGE)
    ensure_that(builder, "ge", size, 0, "a size that depends on data is negative")
    return max(int(most), 0)


def is_inside(x: Padded, dims: Iterable[int] | None = None) -> Operand:
    """Whether each element lies before the padding of `dims`, or else of all dimensions."""
    padded = x.dims if dims is None else sorted(set(dims) & set(x.dims))
    tests = [Position(x.tensor.shape[dim], dim, x.rank) < operand(x.sizes[dim]) for dim in padded]
    return reduce(and_, tests) if tests else True


def filled(builder: Builder, x: Padded, value: float, dims: Iterable[int] | None = None) -> Tensor:
    """The tensor, with `value` as the padding of `dims`, or else of all dimensions."""
    inside, tensor = is_inside(x, dims), x.tensor
    if inside is True:
        return tensor
    chosen = where(inside, tensor, cast(value, tensor.dtype))
    return builder.compute(chosen, tensor.dtype, tensor.shape)


def extreme(dtype: DType, is_greatest: bool) -> float:
    if dtype.is_float:
        return inf if is_greatest else -inf
    half = 1 << dtype.bits - 1
    return {DType.BOOL: (0, 1), DType.UINT8: (0, 255)}.get(dtype, (-half, half - 1))[is_greatest]


def sorting_last(builder: Builder, x: Padded, dim: int, descending: bool) -> Tensor:
    """The tensor with padding that a stable sort along `dim` leaves at the end."""
    dtype = x.tensor.dtype
    last = nan if dtype.is_float and not descending else extreme(dtype, not descending)
    return filled(builder, x, last, [dim])


def common(candidates: Iterable[Extent]) -> Extent:
    """What dimensions that broadcast together come to: the one with the least padding."""
    given = list(candidates)
    fixed = [each for each in given if not isinstance(each[1], Unread) and each[0] != 1]
    padded = [each for each in given if isinstance(each[1], Unread)]
    return fixed[0] if fixed else min(padded, key=lambda each: each[0], default=(1, 1))


def broadcast(shapes: Sequence[Sequence[Extent]]) -> list[Extent]:
    rank = max(map(len, shapes), default=0)
    return [common(each[dim] for each in shapes if len(each) >= -dim) for dim in range(-rank, 0)]


def fitted(builder: Builder, x: Bounded, wanted: Sequence[Extent | None]) -> Padded:
    """`x` with these as its last dimensions, but for those that broadcast and those of None.

    The call fails if the true sizes differ.
    """
    x = Padded.of(x)
    tensor, sizes = x.tensor, list(x.sizes)
    for dim, extent in zip(reversed(range(x.rank)), reversed(wanted), strict=False):
        if extent is None or sizes[dim] == 1:
            continue
        length, size = extent
        if isinstance(size, Unread) or isinstance(sizes[dim], Unread):
            ensure_that(builder, "eq", sizes[dim], size, "sizes that depend on data do not match")
            tensor, sizes[dim] = resized(builder, tensor, dim, length), size
    return Padded(tensor, tuple(sizes))


def resized(builder: Builder, x: Tensor, dim: int, length: int) -> Tensor:
    """The first `length` elements along `dim`. Any beyond its end are padding."""
    if length <= x.shape[dim]:
        return x.narrow(dim, 0, length)
    shape = (*x.shape[:dim], length, *x.shape[dim + 1 :])
    at = positions(shape)
    at[dim] = call("minimum", at[dim], max(x.shape[dim] - 1, 0))
    return builder.compute(builder.take(x, at), x.dtype, shape)


def sizes_of(shape: Iterable[Extent]) -> list[Size]:
    return [size for _, size in shape]
