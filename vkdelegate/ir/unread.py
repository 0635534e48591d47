"""Numbers and sizes that depend on data, while only the GPU knows them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf, isinf
from typing import TypeAlias

from vkdelegate.ir.expr import Operand
from vkdelegate.ir.tensor import Tensor


class NeedsHost(Exception):
    """The call can only be lowered once the host has read its numbers. It may say why."""


@dataclass(eq=False)
class Span:
    """Inclusive bounds of an integer. The checks that a graph makes narrow them."""

    least: float = -inf
    most: float = inf


@dataclass(frozen=True, eq=False)
class Unread:
    """A number in a tensor of rank 0, which is bool, int64 or float32.

    An integer is `scale` times whatever lies in `span`, plus `shift`.
    """

    tensor: Tensor
    span: Span = field(default_factory=Span)
    scale: int = 1  # never 0
    shift: int = 0
    is_rounded: bool = False  # Python's doubles might give another value
    implies: tuple[tuple[Unread, float, float], ...] = ()  # bounds that hold if this is true

    def restrict(self, least: float, most: float) -> None:
        low, high = (least, most) if self.scale > 0 else (most, least)
        if not isinf(low):
            self.span.least = max(self.span.least, -((self.shift - low) // self.scale))
        if not isinf(high):
            self.span.most = min(self.span.most, (high - self.shift) // self.scale)


Number: TypeAlias = "Unread | bool | int | float"
Size: TypeAlias = "Unread | int"


def bounds(number: Number) -> tuple[float, float]:
    if not isinstance(number, Unread):
        return number, number
    ends = [end * number.scale + number.shift for end in (number.span.least, number.span.most)]
    return min(ends), max(ends)


def is_same(one: Number | None, other: Number | None) -> bool:
    """Whether they are equal for all data."""
    if isinstance(one, Unread) and isinstance(other, Unread):
        return (one.span, one.scale, one.shift) == (other.span, other.scale, other.shift)
    return one == other


def operand(number: Number) -> Operand:
    return number.tensor if isinstance(number, Unread) else number


@dataclass(frozen=True, eq=False)
class Padded:
    """A tensor whose true `sizes` may be less than those of `tensor`. Any values lie beyond."""

    tensor: Tensor
    sizes: tuple[Size, ...]

    @staticmethod
    def of(x: Tensor | Padded) -> Padded:
        """With no more padding than its sizes may need, as far as is known by now."""
        if isinstance(x, Tensor):
            return Padded(x, x.shape)
        tensor, sizes = x.tensor, list(x.sizes)
        for dim in x.dims:
            least, most = bounds(sizes[dim])
            if most < tensor.shape[dim]:
                tensor = tensor.narrow(dim, 0, max(int(most), 0))
            if least == most == tensor.shape[dim]:
                sizes[dim] = tensor.shape[dim]
        return Padded(tensor, tuple(sizes))

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def dims(self) -> list[int]:
        """Those that are padded."""
        return [dim for dim, size in enumerate(self.sizes) if isinstance(size, Unread)]


Bounded: TypeAlias = "Tensor | Padded"


def cut(tensor: Tensor, sizes: Sequence[Size]) -> Tensor | Padded:
    """`tensor`, of which only as much counts as the unread ones among `sizes` say."""
    if not any(isinstance(size, Unread) for size in sizes):
        return tensor
    pairs = zip(sizes, tensor.shape, strict=True)
    return Padded(tensor, tuple(size if isinstance(size, Unread) else own for size, own in pairs))


def holds_unread(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(map(holds_unread, value))
    return isinstance(value, Unread | Padded)
