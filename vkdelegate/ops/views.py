"""Operators that only change how memory is read."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.tensor import Tensor, ceil_div, wrap_dim
from vkdelegate.ops.arguments import require
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


def with_copies(*names: str) -> list[str]:
    """Each name, and that of the `_copy` form which ExecuTorch turns it into."""
    parts = [name.partition(".") for name in names]
    return [*names, *(f"{name}_copy{dot}{overload}" for name, dot, overload in parts)]


@operator("clone", "lift_fresh_copy", traits=Trait.MOVES)
@operator(*with_copies("alias", "detach"), traits=Trait.VIEW)
def alias(builder: Builder, x: Tensor, memory_format: None = None) -> Tensor:
    return x


@operator(*with_copies("view"), "_unsafe_view", "reshape", traits=Trait.VIEW)
def view(builder: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    if -1 in shape:
        known = -prod(shape)
        require(known > 0, f"the missing size in {shape} is ambiguous")
        shape = [x.numel // known if size == -1 else size for size in shape]
    return builder.reshape(x, shape)


@operator(*with_copies("permute"), traits=Trait.VIEW)
def permute(builder: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.permute(dims)


@operator(*with_copies("transpose.int", "t"), traits=Trait.VIEW)
def transpose(builder: Builder, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    return x.transpose(first, second)


@operator(*with_copies("unsqueeze"), traits=Trait.VIEW)
def unsqueeze(builder: Builder, x: Tensor, dim: int) -> Tensor:
    return x.unsqueeze(dim)


@operator(*with_copies("squeeze", "squeeze.dim", "squeeze.dims"), traits=Trait.VIEW)
def squeeze(builder: Builder, x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    chosen = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    dropped = {wrap_dim(dim, x.rank) for dim in chosen}
    return builder.reshape(
        x, [size for dim, size in enumerate(x.shape) if size != 1 or dim not in dropped]
    )


@operator(*with_copies("expand"), traits=Trait.VIEW)
def expand(builder: Builder, x: Tensor, shape: Sequence[int], implicit: bool = False) -> Tensor:
    require(len(shape) >= x.rank, f"shape {x.shape} does not expand to {shape}")
    own = (-1,) * (len(shape) - x.rank) + x.shape
    return x.expand([kept if size == -1 else size for size, kept in zip(shape, own, strict=True)])


@operator(*with_copies("slice.Tensor"), traits=Trait.VIEW)
def slice_of(
    builder: Builder, x: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    require(step > 0 and x.rank, "a slice needs a dimension and a positive step")
    chosen = range(x.shape[wrap_dim(dim, x.rank)])[start:end:step]
    return x.narrow(dim, chosen.start, len(chosen), step)


@operator(*with_copies("narrow"), traits=Trait.VIEW)
def narrow(builder: Builder, x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x.narrow(dim, start + x.shape[dim] if start < 0 else start, length)


@operator(*with_copies("select.int"), traits=Trait.VIEW)
def select(builder: Builder, x: Tensor, dim: int, index: int) -> Tensor:
    return x.select(dim, index)


@operator(*with_copies("split_with_sizes"), traits=Trait.VIEW)
def split_with_sizes(builder: Builder, x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    require(sum(sizes) == x.shape[dim], f"sizes {sizes} do not add up to {x.shape[dim]}")
    starts = accumulate(sizes, initial=0)
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@operator(*with_copies("split.Tensor"), traits=Trait.VIEW)
def split(builder: Builder, x: Tensor, size: int, dim: int) -> list[Tensor]:
    total = x.shape[dim]
    require(size > 0 or not total, "the parts must not be empty")
    whole = ceil_div(total, size) - 1 if total else 0
    return split_with_sizes(builder, x, [*[size] * whole, total - size * whole], dim)


@operator(*with_copies("unbind.int"), traits=Trait.VIEW)
def unbind(builder: Builder, x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@operator(*with_copies("diagonal"), traits=Trait.VIEW)
def diagonal(builder: Builder, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    first, second = wrap_dim(first, x.rank), wrap_dim(second, x.rank)
    require(first != second, "a diagonal needs two different dimensions")
    down, across = max(-offset, 0), max(offset, 0)
    length = max(min(x.shape[first] - down, x.shape[second] - across), 0)
    others = [dim for dim in range(x.rank) if dim not in (first, second)]
    shape = [*(x.shape[dim] for dim in others), length]
    strides = [*(x.strides[dim] for dim in others), x.strides[first] + x.strides[second]]
    return x.restride(
        shape, strides, down * x.strides[first] + across * x.strides[second] if length else 0
    )


@operator(*with_copies("unfold"), traits=Trait.VIEW)
def unfold(builder: Builder, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    require(x.rank and 0 < size <= x.shape[dim] and step > 0, "the window does not fit")
    starts = x.narrow(dim, 0, (x.shape[dim] - size) // step + 1, step)
    return starts.restride((*starts.shape, size), (*starts.strides, x.strides[dim]))
