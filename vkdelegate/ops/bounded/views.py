"""Views of padded tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.tensor import wrap_dim
from vkdelegate.ir.unread import Bounded, Padded, Size, Unread, bounds, cut, holds_unread, is_same
from vkdelegate.ops.bounded.numbers import calculate, ensure_that
from vkdelegate.ops.bounded.padding import Extent, extents, fitted, room_for, sizes_of
from vkdelegate.ops.bounded.table import Plain, only_if, rule, take_unread
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait
from vkdelegate.ops.views import with_copies


@rule(*with_copies("alias", "detach"), "clone", "lift_fresh_copy")
def alias(builder: Builder, plain: Plain, x: Padded, *layout: None) -> Padded:
    return x


@rule(*with_copies("permute"))
def permute(builder: Builder, plain: Plain, x: Padded, dims: Sequence[int]) -> Bounded:
    return cut(plain(x.tensor, dims), [x.sizes[dim] for dim in dims])


@rule(*with_copies("transpose.int", "t"))
def transpose(builder: Builder, plain: Plain, x: Padded, one: int = 0, other: int = -1) -> Bounded:
    sizes = list(x.sizes)
    sizes[one], sizes[other] = sizes[other], sizes[one]
    return cut(x.tensor.transpose(one, other), sizes)


@rule(*with_copies("unsqueeze"))
def unsqueeze(builder: Builder, plain: Plain, x: Padded, dim: int) -> Bounded:
    dim = wrap_dim(dim, x.rank + 1)
    return cut(plain(x.tensor, dim), [*x.sizes[:dim], 1, *x.sizes[dim:]])


@rule(*with_copies("view_as_real"))
def view_as_real(builder: Builder, plain: Plain, z: Padded) -> Bounded:
    return cut(plain(z.tensor), [*z.sizes, 2])


@rule(*with_copies("view_as_complex"))
def view_as_complex(builder: Builder, plain: Plain, x: Padded) -> Bounded:
    only_if(x.sizes[-1] == 2)
    return cut(plain(x.tensor), x.sizes[:-1])


@rule(*with_copies("squeeze", "squeeze.dim", "squeeze.dims"))
def squeeze(builder: Builder, plain: Plain, x: Padded, dims: Any = None) -> Bounded:
    x = Padded.of(x)
    named = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    chosen = {wrap_dim(dim, x.rank) for dim in named}
    only_if(all(bounds(x.sizes[dim])[0] > 1 for dim in chosen.intersection(x.dims)))
    kept = [dim for dim, size in enumerate(x.sizes) if dim not in chosen or size != 1]
    tensor = builder.reshape(x.tensor, [x.tensor.shape[dim] for dim in kept])
    return cut(tensor, [x.sizes[dim] for dim in kept])


@operator("fused::squeeze_but", traits=Trait.VIEW)
def squeeze_but(builder: Builder, x: Bounded, dims: Sequence[int], kept: Sequence[int]) -> Bounded:
    """Later calls count on the `kept` dimensions, which PyTorch would drop at a size of 1."""
    x = Padded.of(x)
    problem = "squeeze met a size of 1 that depends on data. Name the dimension to drop"
    for dim in kept:
        ensure_that(builder, "ne", x.sizes[dim], 1, problem)
    return squeeze(builder, squeeze_but, x, dims)


take_unread("fused::squeeze_but")


@rule(*with_copies("expand"))
def expand(builder: Builder, plain: Plain, x: Bounded, sizes: Sequence[Size], *_: bool) -> Bounded:
    own = extents(Padded.of(x))
    shape: list[Extent] = []
    for extent, size in zip([(1, 1)] * (len(sizes) - len(own)) + own, sizes, strict=True):
        if size == -1:
            shape.append(extent)
        elif isinstance(size, Unread):
            shape.append((room_for(builder, size) if extent[1] == 1 else extent[0], size))
        else:
            shape.append((size, size))
    tensor = fitted(builder, x, shape).tensor.expand([length for length, _ in shape])
    return cut(tensor, sizes_of(shape))


def _fixed_runs(sizes: Sequence[Size]) -> list[int]:
    """The products of the fixed sizes before, between and after the others."""
    runs = [1]
    for size in sizes:
        if isinstance(size, Unread) or size == -1:
            runs.append(1)
        else:
            runs[-1] *= size
    return runs


@rule(*with_copies("view"), "_unsafe_view", "reshape")
def view(builder: Builder, plain: Plain, x: Bounded, sizes: Sequence[Size]) -> Bounded:
    """Padded dimensions stay as they are, but the last may take in what follows it."""
    only_if(isinstance(x, Padded))
    assert isinstance(x, Padded)
    (*outer, inner), (*wanted_outer, wanted_inner) = _fixed_runs(x.sizes), _fixed_runs(sizes)
    only_if(outer == wanted_outer and inner and wanted_inner and inner % wanted_inner == 0)
    padded = [extents(x)[dim] for dim in x.dims]
    ratio, (length, size) = inner // wanted_inner, padded[-1]
    padded[-1] = length * ratio, calculate(builder, "mul", size, ratio)
    shape: list[Extent] = []
    for size in sizes:
        shape.append(padded.pop(0) if isinstance(size, Unread) or size == -1 else (size, size))
        if isinstance(size, Unread):
            only_if(not padded or is_same(size, shape[-1][1]))  # it may trade with a later one
            ensure_that(builder, "eq", size, shape[-1][1], "a view has another number of elements")
    return cut(builder.reshape(x.tensor, [length for length, _ in shape]), sizes_of(shape))


@rule(*with_copies("unbind.int"))
def unbind(builder: Builder, plain: Plain, x: Padded, dim: int) -> list[Bounded]:
    dim = wrap_dim(dim, x.rank)
    only_if(dim not in x.dims)
    return [cut(each, x.sizes[:dim] + x.sizes[dim + 1 :]) for each in plain(x.tensor, dim)]


@rule("repeat")
def repeat(builder: Builder, plain: Plain, x: Bounded, counts: Sequence[Size]) -> Bounded:
    """Only what has one element is repeated an unread number of times."""
    x = Padded.of(x)
    own = [1] * (len(counts) - x.rank) + list(x.sizes)
    pairs = list(zip(own, counts, strict=True))
    only_if(all(1 in pair or not holds_unread(pair) for pair in pairs))
    times = [room_for(builder, each) if isinstance(each, Unread) else each for each in counts]
    return cut(plain(x.tensor, times), [each if size == 1 else size for size, each in pairs])
