"""A chain's code: straight-line instructions that name their storages by number, called a slot.

A model's layers run the same code on other storages. Code never changes, so whatever is worked out
from it is memoized, and the later layers only look it up.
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
# One of the kernel's four neighbouring results: `number % 4`, and `number // 4` on for each part.
GATE = "gate"
SAME = "same"

CHECK = "long_checked"  # the one function that binds the fault flag

NO_SLOT = -1  # of a view that only counts positions

memoized = lru_cache(maxsize=512)


class View(NamedTuple):
    slot: int
    offset: int
    strides: Shape
    extra_reach: int = 0  # the most that a computed address adds

    def last(self, shape: Shape) -> int:
        steps = sum(map(mul, shape, self.strides)) - sum(self.strides)
        return self.offset + steps + self.extra_reach

    def has_aligned_runs(self, length: int) -> bool:
        """Whether that many neighbours in the last dimension are one aligned run in memory."""
        *outer, inner = self.strides or (0,)
        return inner == 1 and not any(value % length for value in (self.offset, *outer))


class Instruction(NamedTuple):
    """Arguments are distances back to earlier instructions, so code can be spliced as it is."""

    function: str
    is_float: bool
    arguments: tuple[int, ...] = ()
    view: View | None = None
    number: int = 0  # a float's bits, since 0.0 and -0.0 would be equal


class ChainCode:
    """Compared by identity. The first `row_rank` dimensions make the row, the others the column."""

    __slots__ = (
        "accesses",
        "checks",
        "instructions",
        "is_gated",
        "loads",
        "row_rank",
        "shape",
        "width",
    )

    def __init__(self, shape: Shape, row_rank: int, instructions: Sequence[Instruction]) -> None:
        self.shape, self.row_rank, self.instructions = shape, row_rank, tuple(instructions)
        # How many neighbouring columns one run of the code handles.
        self.width = 4 if len(shape) > row_rank and shape[-1] % 4 == 0 else 1
        self.accesses: list[View] = []  # the loads, then the store if there is one
        self.loads: list[View] = []
        self.checks = False
        # Its last dimension then counts the parts that it makes of each four results of the kernel.
        self.is_gated = False
        for function, _, _, view, _ in instructions:
            if view is None:
                self.checks |= function == CHECK
                if function == GATE:
                    self.is_gated, self.width = True, 4
            elif function != POSITION:
                self.accesses.append(view)
                if function == LOAD:
                    self.loads.append(view)

    @property
    def target(self) -> View:
        assert self.instructions[-1].function == STORE
        return self.accesses[-1]

    def is_vector(self, view: View) -> bool:
        return self.width == 4 and view.has_aligned_runs(4)


@memoized
def shared_code(shape: Shape, row_rank: int, instructions: tuple[Instruction, ...]) -> ChainCode:
    """The same code for the same arguments."""
    # A damaged file's 4.0 must not be kept where a sound one will look for 4.
    views = [each.view for each in instructions if each.view]
    index(sum(shape) + row_rank + sum([view.last(shape) for view in views]))
    return ChainCode(shape, row_rank, instructions)


def with_views(
    instructions: Sequence[Instruction], change: Callable[[View], View]
) -> list[Instruction]:
    return [
        Instruction(each.function, each.is_float, each.arguments, change(each.view))
        if each.view
        else each
        for each in instructions
    ]


@memoized
def permuted(code: ChainCode, dims: tuple[int, ...], row_rank: int) -> ChainCode:
    """A dimension that is left out stays at its first index."""
    return ChainCode(tuple([code.shape[dim] for dim in dims]), row_rank, _strided_by(code, dims))


@memoized
def ordered_like(code: ChainCode, strides: Shape) -> ChainCode:
    """Code without rows that walks through a view with these strides in memory order."""
    dims = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    is_ordered = dims == sorted(dims) and not code.row_rank
    return coalesced(code if is_ordered else permuted(code, tuple(dims), 0))


@memoized
def coalesced(code: ChainCode) -> ChainCode:
    """The same walk in the fewest dimensions."""
    all_strides = {each.view.strides for each in code.instructions if each.view}
    kept: list[int] = []
    sizes: list[int] = []
    for dim, size in enumerate(code.shape):
        if size == 1:
            continue
        joins = kept and (kept[-1] < code.row_rank) == (dim < code.row_rank)
        if joins and all(strides[kept[-1]] == strides[dim] * size for strides in all_strides):
            kept[-1], sizes[-1] = dim, sizes[-1] * size
        else:
            kept.append(dim)
            sizes.append(size)
    if len(kept) == len(code.shape):
        return code
    return ChainCode(
        tuple(sizes), sum(dim < code.row_rank for dim in kept), _strided_by(code, kept)
    )


def narrowed(code: ChainCode, dim: int, start: int, length: int) -> ChainCode:
    def shift(view: View) -> View:
        return view._replace(offset=view.offset + start * view.strides[dim])

    shape = (*code.shape[:dim], length, *code.shape[dim + 1 :])
    return ChainCode(shape, code.row_rank, with_views(code.instructions, shift))


def _strided_by(code: ChainCode, dims: Sequence[int]) -> list[Instruction]:
    def pick(view: View) -> View:
        slot, offset, strides, extra_reach = view
        return View(slot, offset, tuple([strides[dim] for dim in dims]), extra_reach)

    return with_views(code.instructions, pick)
