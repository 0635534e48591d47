"""Forms: straight-line code over one iteration space, with slots in place of storages.

A model's layers repeat, with the same forms over other storages. Forms never change, so whatever is
worked out from one is remembered, and the later layers only look it up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import index, mul
from typing import NamedTuple

from vkdelegate.ir.expr import Shape

# What an instruction can be, besides a call of a GLSL function.
LOAD = "load"  # its optional argument is added to the address
STORE = "store"  # takes the value and, optionally, what to add to the address
POSITION = "position"  # a view's address as a value
NUMBER = "number"
GIVEN = "given"  # the kernel's result
SAME = "same"

CHECK = "long_checked"  # the one function that binds the fault flag

NO_SLOT = -1  # of a view that only counts positions

remembered = lru_cache(maxsize=512)


class View(NamedTuple):
    slot: int
    offset: int
    strides: Shape
    extra_reach: int = 0  # the most that a computed address adds

    def last(self, shape: Shape) -> int:
        steps = sum(map(mul, shape, self.strides)) - sum(self.strides)
        return self.offset + steps + self.extra_reach


class Instruction(NamedTuple):
    """Arguments are distances back to earlier instructions, so code can be spliced as it is."""

    function: str
    is_float: bool
    arguments: tuple[int, ...] = ()
    view: View | None = None
    number: int = 0  # a float's bits, since 0.0 and -0.0 would be equal


class Form:
    """Compared by identity. The first `row_rank` dimensions make the row, the others the column."""

    __slots__ = ("accesses", "checks", "code", "lanes", "loads", "row_rank", "shape")

    def __init__(self, shape: Shape, row_rank: int, code: Sequence[Instruction]) -> None:
        self.shape, self.row_rank, self.code = shape, row_rank, tuple(code)
        # How many neighbouring columns one run of the code handles.
        self.lanes = 4 if len(shape) > row_rank and shape[-1] % 4 == 0 else 1
        self.accesses: list[View] = []  # the loads, then the store if there is one
        self.loads: list[View] = []
        self.checks = False
        for function, _, _, view, _ in code:
            if view is None:
                self.checks |= function == CHECK
            elif function != POSITION:
                self.accesses.append(view)
                if function == LOAD:
                    self.loads.append(view)

    @property
    def target(self) -> View:
        assert self.code[-1].function == STORE
        return self.accesses[-1]

    def is_vector(self, view: View) -> bool:
        """Whether four lanes of `view` are one aligned run in memory."""
        *outer, inner = view.strides or (0,)
        return (
            inner == 1 and self.lanes == 4 and not any(value % 4 for value in (view.offset, *outer))
        )


@remembered
def shared_form(shape: Shape, row_rank: int, code: tuple[Instruction, ...]) -> Form:
    """The same form for the same arguments."""
    # A damaged file's 4.0 must not be kept where a sound one will look for 4.
    views = [each.view for each in code if each.view]
    index(sum(shape) + row_rank + sum([view.last(shape) for view in views]))
    return Form(shape, row_rank, code)


def with_views(code: Sequence[Instruction], change: Callable[[View], View]) -> list[Instruction]:
    return [
        Instruction(each.function, each.is_float, each.arguments, change(each.view))
        if each.view
        else each
        for each in code
    ]


@remembered
def permuted(form: Form, dims: tuple[int, ...], row_rank: int) -> Form:
    """A dimension that is left out stays at its first index."""
    return Form(tuple([form.shape[dim] for dim in dims]), row_rank, _strided_by(form, dims))


@remembered
def ordered_like(form: Form, strides: Shape) -> Form:
    """A form without rows that walks through a view with these strides in memory order."""
    dims = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    is_ordered = dims == sorted(dims) and not form.row_rank
    return coalesced(form if is_ordered else permuted(form, tuple(dims), 0))


@remembered
def coalesced(form: Form) -> Form:
    """The same walk in the fewest dimensions."""
    all_strides = {each.view.strides for each in form.code if each.view}
    kept: list[int] = []
    sizes: list[int] = []
    for dim, size in enumerate(form.shape):
        if size == 1:
            continue
        joins = kept and (kept[-1] < form.row_rank) == (dim < form.row_rank)
        if joins and all(strides[kept[-1]] == strides[dim] * size for strides in all_strides):
            kept[-1], sizes[-1] = dim, sizes[-1] * size
        else:
            kept.append(dim)
            sizes.append(size)
    if len(kept) == len(form.shape):
        return form
    return Form(tuple(sizes), sum(dim < form.row_rank for dim in kept), _strided_by(form, kept))


def narrowed(form: Form, dim: int, start: int, length: int) -> Form:
    def shift(view: View) -> View:
        return view._replace(offset=view.offset + start * view.strides[dim])

    shape = (*form.shape[:dim], length, *form.shape[dim + 1 :])
    return Form(shape, form.row_rank, with_views(form.code, shift))


def _strided_by(form: Form, dims: Sequence[int]) -> list[Instruction]:
    def pick(view: View) -> View:
        slot, offset, strides, extra_reach = view
        return View(slot, offset, tuple([strides[dim] for dim in dims]), extra_reach)

    return with_views(form.code, pick)
