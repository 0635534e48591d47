"""The plain graph: a chain of ATen calls over typed values, with nothing device-specific."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeAlias

from vkdelegate.format.dtypes import DType


@dataclass(frozen=True)
class Symbol:
    """A size that may differ between calls, within inclusive bounds."""

    name: str
    lower: int
    upper: int


@dataclass(frozen=True)
class Extent:
    """The dynamic size `scale * graph.symbols[symbol] + offset`."""

    symbol: int
    scale: int = 1
    offset: int = 0


def size_bounds(symbols: Sequence[Symbol], size: int | Extent) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    symbol = symbols[size.symbol]
    low, high = sorted(size.scale * end + size.offset for end in (symbol.lower, symbol.upper))
    return low, high


class Role(IntEnum):
    TENSOR = 0  # an input, or the result of a node
    CONSTANT = 1
    STATE = 2  # keeps its contents between calls; methods share it by name
    SCALAR = 3  # a number that the host knows: a size, or arithmetic on sizes


@dataclass(frozen=True)
class Value:
    """Something that nodes read or produce.

    Inputs, outputs, constants and state declare their shape. Other shapes follow from the
    operators' rules and are left empty.
    """

    name: str
    dtype: DType
    shape: tuple[int | Extent, ...] = ()
    role: Role = Role.TENSOR
    data_key: str = ""  # row-major bytes in the named-data store; state without any starts as zeros
    stored: DType | None = None  # the type of those bytes, where it is narrower than `dtype`

    @property
    def stored_type(self) -> DType:
        return self.dtype if self.stored is None else self.stored


@dataclass(frozen=True)
class Ref:
    """An argument that names `graph.values[index]`."""

    index: int


Argument: TypeAlias = "bool | int | float | str | DType | Ref | tuple[Argument, ...] | None"


@dataclass(frozen=True)
class Node:
    """One operator call.

    `op` is the overload's name without `.default`: `aten.relu`, `aten.add.Tensor`. `args` holds
    every argument of its schema in order, keyword-only ones too, with defaults filled in.
    Layouts, devices and memory formats are `None`.
    """

    op: str
    args: tuple[Argument, ...]
    outputs: tuple[int, ...]
    layer: str = ""  # the path of the module that made the call
    source: str = ""  # its file and line
    half: bool = False  # float32 results may be stored, and products taken, as float16
    fast: bool = False  # products may sum short runs in float16, or round rows to int8

    def inputs(self) -> Iterator[int]:
        return _references(self.args)


@dataclass
class Graph:
    values: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    updates: list[tuple[int, int]] = field(default_factory=list)  # (state, its value after a call)
    symbols: list[Symbol] = field(default_factory=list)
    # A part that the compiler cuts from a graph has no declared shapes along the cut.
    checks_inputs: bool = True
    checks_outputs: bool = True

    def add_value(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1


def _references(argument: Argument) -> Iterator[int]:
    if isinstance(argument, Ref):
        yield argument.index
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _references(item)
