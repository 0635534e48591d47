"""Chains: expressions flattened into straight-line code over one iteration space.

A kernel sees that space as rows and columns. It may read its input from one chain, its source, and
hand its results to another, its sink. Fusion grows both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from operator import mul
from typing import NamedTuple

from vkdelegate.ir.expr import Call, Expr, Number, Position, Shape, Take
from vkdelegate.ir.tensor import Storage, Tensor, broadcast_strides

# What an instruction can be, besides a call of a GLSL function.
LOAD = "load"  # its optional argument is added to the address
STORE = "store"  # takes the value and, optionally, what to add to the address
POSITION = "position"  # a view's address as a value
NUMBER = "number"
GIVEN = "given"  # the kernel's result
SAME = "same"

CHECK = "long_checked"  # the one function that binds the fault flag


class View(NamedTuple):
    storage: Storage | None
    offset: int
    strides: Shape
    extra_reach: int = 0  # the most that a computed address adds

    def last(self, shape: Shape) -> int:
        steps = sum(map(mul, shape, self.strides)) - sum(self.strides)
        return self.offset + steps + self.extra_reach

    def window(self, shape: Shape) -> tuple[int, int]:
        assert self.storage is not None
        return self.storage.window(self.offset, self.last(shape))


class Instruction(NamedTuple):
    """Arguments are distances back to earlier instructions, so code can be spliced as it is."""

    function: str
    is_float: bool
    arguments: tuple[int, ...] = ()
    view: View | None = None
    number: int | float = 0


@dataclass(slots=True)
class Chain:
    shape: Shape
    row_rank: int  # this many leading dimensions make the row; the others make the column
    code: list[Instruction]

    @property
    def rows(self) -> int:
        return prod(self.shape[: self.row_rank])

    @property
    def columns(self) -> int:
        return prod(self.shape[self.row_rank :])

    @property
    def target(self) -> View:
        view = self.code[-1].view
        assert self.code[-1].function == STORE and view is not None
        return view

    def views(self) -> list[View]:
        return [instruction.view for instruction in self.code if instruction.view]

    def loads(self) -> list[tuple[Storage, View]]:
        return [
            (view.storage, view)
            for function, _, _, view, _ in self.code
            if function == LOAD and view and view.storage
        ]

    def with_views(
        self, shape: Sequence[int], row_rank: int, change: Callable[[View], View]
    ) -> Chain:
        code = [
            Instruction(each.function, each.is_float, each.arguments, change(each.view))
            if each.view
            else each
            for each in self.code
        ]
        return Chain(tuple(shape), row_rank, code)

    def permuted(self, dims: Sequence[int], row_rank: int) -> Chain:
        """Dimensions of size 1 may be left out."""

        def permute(view: View) -> View:
            return View(
                view.storage,
                view.offset,
                tuple([view.strides[dim] for dim in dims]),
                view.extra_reach,
            )

        return self.with_views([self.shape[dim] for dim in dims], row_rank, permute)

    def ordered_like(self, view: View) -> Chain:
        """A chain without rows that walks through `view` in memory order."""
        dims = sorted(range(len(self.shape)), key=view.strides.__getitem__, reverse=True)
        return (
            self if dims == sorted(dims) and not self.row_rank else self.permuted(dims, 0)
        ).coalesced()

    def narrowed(self, dim: int, start: int, length: int) -> Chain:
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self.with_views(
            shape,
            self.row_rank,
            lambda view: view._replace(offset=view.offset + start * view.strides[dim]),
        )

    def coalesced(self) -> Chain:
        """The same walk in the fewest dimensions."""
        if len(self.shape) == 1 and self.shape != (1,):
            return self
        all_strides = {each.view.strides for each in self.code if each.view}
        kept: list[int] = []
        sizes: list[int] = []
        for dim, size in enumerate(self.shape):
            if size == 1:
                continue
            joins = kept and (kept[-1] < self.row_rank) == (dim < self.row_rank)
            if joins and all(strides[kept[-1]] == strides[dim] * size for strides in all_strides):
                kept[-1], sizes[-1] = dim, sizes[-1] * size
            else:
                kept.append(dim)
                sizes.append(size)
        if len(kept) == len(self.shape):
            return self
        merged = self.permuted(kept, sum(dim < self.row_rank for dim in kept))
        merged.shape = tuple(sizes)
        return merged

    @property
    def lanes(self) -> int:
        """How many neighbouring columns one run of the chain handles."""
        return 4 if len(self.shape) > self.row_rank and self.shape[-1] % 4 == 0 else 1

    def is_vector(self, view: View) -> bool:
        """Whether four lanes of `view` are one aligned run in memory."""
        *outer, inner = view.strides or (0,)
        return (
            inner == 1 and self.lanes == 4 and not any(value % 4 for value in (view.offset, *outer))
        )


def flatten(shape: Shape, *roots: Expr) -> tuple[list[Instruction], list[int]]:
    """The code that evaluates `roots` over `shape`, and where in it each one's value is."""
    code: list[Instruction] = []
    places: dict[int, int] = {}
    waiting = list(reversed(roots))
    while waiting:
        expr = waiting[-1]
        missing = [argument for argument in expr.arguments if id(argument) not in places]
        if missing:
            waiting += reversed(missing)
        elif id(waiting.pop()) not in places:
            distances = tuple([len(code) - places[id(argument)] for argument in expr.arguments])
            places[id(expr)] = len(code)
            code.append(_instruction(expr, distances, shape))
    return code, [places[id(root)] for root in roots]


def _instruction(expr: Expr, arguments: tuple[int, ...], shape: Shape) -> Instruction:
    if isinstance(expr, Call):
        return Instruction(expr.function, expr.is_float, arguments)
    if isinstance(expr, Tensor):
        return Instruction(LOAD, expr.is_float, (), view_of(expr, shape))
    if isinstance(expr, Number):
        return Instruction(NUMBER, expr.is_float, number=expr.value)
    if isinstance(expr, Take):
        return Instruction(LOAD, expr.is_float, arguments, anywhere_in(expr.tensor, shape))
    assert isinstance(expr, Position)
    return Instruction(
        POSITION, False, (), View(None, 0, broadcast_strides(expr.shape, expr.strides, shape))
    )


def view_of(tensor: Tensor, shape: Shape) -> View:
    return View(
        tensor.storage, tensor.offset, broadcast_strides(tensor.shape, tensor.strides, shape)
    )


def anywhere_in(tensor: Tensor, shape: Shape) -> View:
    return View(tensor.storage, tensor.offset, (0,) * len(shape), tensor.reach)


def sink_into(target: Tensor, row_rank: int, is_float: bool = True) -> Chain:
    """The sink that stores a kernel's results. Its first `row_rank` dimensions are the row."""
    store = Instruction(STORE, is_float, (1,), view_of(target, target.shape))
    return Chain(target.shape, row_rank, [Instruction(GIVEN, is_float), store])
