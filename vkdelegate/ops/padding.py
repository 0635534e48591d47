"""Padding. A negative amount crops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Operand, call, cast, clamp, positions, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ops.arguments import require
from vkdelegate.ops.layouts import compute_like
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


def _padded(x: Tensor, amounts: Sequence[int]) -> tuple[list[int], dict[int, int]]:
    """The result's shape, and how much precedes `x` along each dimension that changes."""
    require(len(amounts) % 2 == 0 and len(amounts) <= 2 * x.rank, "it pads each dimension twice")
    shape, leading = list(x.shape), {}
    for dim, before, after in zip(
        reversed(range(x.rank)), amounts[::2], amounts[1::2], strict=False
    ):
        if before or after:
            shape[dim] += before + after
            leading[dim] = before
    return shape, leading


@operator("constant_pad_nd", traits=Trait.MOVES)
def constant_pad(builder: Builder, x: Tensor, amounts: Sequence[int], fill: float) -> Tensor:
    shape, leading = _padded(x, amounts)
    if max(amounts, default=0) <= 0:
        for dim, before in leading.items():
            x = x.narrow(dim, -before, shape[dim])
        return x
    where_from = positions(tuple(shape))
    inside: Operand = True
    for dim, before in leading.items():
        position = where_from[dim] - before
        where_from[dim] = clamp(position, 0, x.shape[dim] - 1)
        inside = call("equal", position, where_from[dim]) & inside
    value = cast(fill, x.dtype)
    if x.numel:
        value = where(inside, builder.take(x, where_from), value)
    return compute_like(builder, value, x, shape)


def _pad_from_inside(
    builder: Builder, x: Tensor, amounts: Sequence[int], fold: Callable[[Expr, int], Expr]
) -> Tensor:
    """`fold` brings a position beyond a dimension of some size back inside it."""
    shape, leading = _padded(x, amounts)
    require(all(x.shape[dim] for dim in leading), "an empty dimension has nothing to pad with")
    where_from = positions(tuple(shape))
    for dim, before in leading.items():
        where_from[dim] = fold(where_from[dim] - before, x.shape[dim])
    return compute_like(builder, builder.take(x, where_from), x, shape)


def _widest(x: Tensor, amounts: Sequence[int]) -> int:
    """By how much the padding most exceeds the size of its dimension."""
    sizes = [size for size in reversed(x.shape) for _ in range(2)]
    return max((amount - size for amount, size in zip(amounts, sizes, strict=False)), default=-1)


@operator(
    "reflection_pad1d", "reflection_pad2d", "reflection_pad3d", whole=True, traits=Trait.MOVES
)
def reflection_pad(builder: Builder, x: Tensor, amounts: Sequence[int]) -> Tensor:
    require(_widest(x, amounts) < 0, "the padding must be smaller than its dimension")
    return _pad_from_inside(
        builder, x, amounts, lambda at, size: size - 1 - call("abs", size - 1 - call("abs", at))
    )


@operator(
    "replication_pad1d", "replication_pad2d", "replication_pad3d", whole=True, traits=Trait.MOVES
)
def replication_pad(builder: Builder, x: Tensor, amounts: Sequence[int]) -> Tensor:
    return _pad_from_inside(builder, x, amounts, lambda at, size: clamp(at, 0, size - 1))


@operator("_pad_circular", traits=Trait.MOVES)
def circular_pad(builder: Builder, x: Tensor, amounts: Sequence[int]) -> Tensor:
    require(_widest(x, amounts) <= 0, "the padding must not wrap around more than once")
    x = constant_pad(builder, x, [min(amount, 0) for amount in amounts], 0)
    grown = [max(amount, 0) for amount in amounts]
    return _pad_from_inside(builder, x, grown, lambda at, size: at % size)


@operator("pad", whole=True, traits=Trait.MOVES)
def pad(
    builder: Builder, x: Tensor, amounts: Sequence[int], mode: str, fill: float | None
) -> Tensor:
    if mode == "constant":
        return constant_pad(builder, x, amounts, 0 if fill is None else fill)
    modes = {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}
    require(mode in modes, f"{mode!r} is not a padding mode")
    return modes[mode](builder, x, amounts)
