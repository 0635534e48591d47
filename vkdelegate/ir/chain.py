"""Chains: expressions flattened into straight-line code over one iteration space.

A kernel sees that space as rows and columns. It may read its input from one chain, its source, and
hand its results to another, its sink. Fusion grows both.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence

from vkdelegate.errors import UnsupportedError
from vkdelegate.ir import chain_code
from vkdelegate.ir.chain_code import (
    GIVEN,
    LOAD,
    NO_SLOT,
    NUMBER,
    POSITION,
    STORE,
    ChainCode,
    Instruction,
    View,
    shared_code,
)
from vkdelegate.ir.expr import Expr, FunctionCall, Number, Position, Shape
from vkdelegate.ir.tensor import Storage, Take, Tensor, broadcast_strides, window_of

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


class Chain:
    """Code, with a different storage in each of its slots."""

    __slots__ = ("code", "row_rank", "shape", "storages")

    def __init__(self, code: ChainCode, storages: tuple[Storage, ...]) -> None:
        self.code, self.storages = code, storages
        self.shape, self.row_rank = code.shape, code.row_rank

    @property
    def rows(self) -> int:
        return math.prod(self.shape[: self.row_rank])

    @property
    def columns(self) -> int:
        return math.prod(self.shape[self.row_rank :])

    @property
    def stored(self) -> Storage:
        return self.storages[self.code.target.slot]

    def loaded(self) -> list[Storage]:
        """The storage of each of the code's loads."""
        return [self.storages[view.slot] for view in self.code.loads]

    def loads_from(self, storage: Storage) -> set[View]:
        return {view for view in self.code.loads if self.storages[view.slot] is storage}

    def oversized_view(self, most_bytes: int) -> View | None:
        """An access that spans more than one binding can."""
        for view in self.code.accesses:
            storage = self.storages[view.slot]
            if storage.byte_size > most_bytes:
                start, end = window_of(storage.dtype, view.offset, view.last(self.shape))
                if end - start > most_bytes:
                    return view
        return None

    def moved(self, twins: Mapping[Storage, Storage]) -> Chain:
        return Chain(self.code, tuple([twins[storage] for storage in self.storages]))

    def permuted(self, dims: Sequence[int], row_rank: int) -> Chain:
        return Chain(chain_code.permuted(self.code, tuple(dims), row_rank), self.storages)

    def ordered_like(self, view: View) -> Chain:
        return Chain(chain_code.ordered_like(self.code, view.strides), self.storages)

    def coalesced(self) -> Chain:
        return Chain(chain_code.coalesced(self.code), self.storages)

    def narrowed(self, dim: int, start: int, length: int) -> Chain:
        return Chain(chain_code.narrowed(self.code, dim, start, length), self.storages)


class Flattened:
    """The code that evaluates `roots` over `shape`, on its way to becoming a chain."""

    def __init__(self, shape: Shape, roots: Sequence[Expr]) -> None:
        self._shape, self._is_float = shape, roots[0].is_float
        self._slots: dict[Storage, int] = {}
        instructions: list[Instruction] = []
        places: dict[Expr, int] = {}
        waiting = list(reversed(roots))
        while waiting:
            expr = waiting[-1]
            if expr.arguments and (missing := [e for e in expr.arguments if e not in places]):
                waiting += reversed(missing)
            elif waiting.pop() not in places:
                places[expr] = len(instructions)
                instructions.append(self._instruction(expr, places))
        self.instructions = instructions
        self._distances = tuple([len(instructions) - places[root] for root in roots])

    def source(self, row_rank: int) -> Chain:
        return Chain(
            shared_code(self._shape, row_rank, tuple(self.instructions)), tuple(self._slots)
        )

    def storing(self, target: Tensor) -> Chain:
        """The first root is the value. A second is its distance from the target's start."""
        view = self._view(target) if len(self._distances) == 1 else self._anywhere_in(target)
        store = Instruction(STORE, self._is_float, self._distances, view)
        return Chain(shared_code(self._shape, 0, (*self.instructions, store)), tuple(self._slots))

    def _instruction(self, expr: Expr, places: dict[Expr, int]) -> Instruction:
        if isinstance(expr, Tensor):
            return Instruction(LOAD, expr.is_float, (), self._view(expr))
        if isinstance(expr, Number):
            return Instruction(NUMBER, expr.is_float, number=_bits(expr.value))
        if isinstance(expr, Position):
            strides = broadcast_strides(expr.shape, expr.strides, self._shape)
            return Instruction(POSITION, False, (), View(NO_SLOT, 0, strides))
        arguments = tuple([places[expr] - places[argument] for argument in expr.arguments])
        if isinstance(expr, Take):
            return Instruction(LOAD, expr.is_float, arguments, self._anywhere_in(expr.tensor))
        assert isinstance(expr, FunctionCall)
        return Instruction(expr.function, expr.is_float, arguments)

    def _slot(self, tensor: Tensor) -> int:
        if tensor.dtype.is_composite:
            raise UnsupportedError(f"the GPU does not run it on {tensor.dtype}")
        return self._slots.setdefault(tensor.storage, len(self._slots))

    def _view(self, tensor: Tensor) -> View:
        strides = broadcast_strides(tensor.shape, tensor.strides, self._shape)
        return View(self._slot(tensor), tensor.offset, strides)

    def _anywhere_in(self, tensor: Tensor) -> View:
        return View(self._slot(tensor), tensor.offset, (0,) * len(self._shape), tensor.reach)


def sink_into(target: Tensor, row_rank: int, is_float: bool = True) -> Chain:
    """The sink that stores a kernel's results. Its first `row_rank` dimensions are the row."""
    store = Instruction(STORE, is_float, (1,), View(0, target.offset, target.strides))
    instructions = Instruction(GIVEN, is_float), store
    return Chain(shared_code(target.shape, row_rank, instructions), (target.storage,))


def _bits(number: int | float) -> int:
    if not isinstance(number, float):
        return number
    finite = math.copysign(math.inf, number) if abs(number) >= _FLOAT32_OVERFLOW else number
    return int.from_bytes(struct.pack("<f", finite), "little")
