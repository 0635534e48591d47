"""The one table of operators, which the partitioner and the runtime both ask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from vkdelegate.errors import UnsupportedError
from vkdelegate.ir.builder import Builder
from vkdelegate.ops.traits import Trait

Lowering = TypeVar("Lowering", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    """How calls of one ATen overload become GPU work.

    `lower` takes a builder and then the schema's arguments in order. It is the shape rule and the
    acceptance test too: it returns the results, or raises `UnsupportedError` with the reason.
    """

    name: str
    lower: Callable[..., Any]
    whole: bool  # ExecuTorch is asked not to decompose it
    traits: Trait

    @property
    def family(self) -> str:
        return self.lower.__module__.rpartition(".")[2]


OPERATORS: dict[str, Operator] = {}


def qualified(name: str) -> str:
    """A name without a namespace is an ATen operator's."""
    return name.replace("::", ".") if "::" in name else f"aten.{name}"


def operator(
    *names: str, whole: bool = False, traits: Trait = Trait.NONE
) -> Callable[[Lowering], Lowering]:
    """Registers a lowering."""

    def register(lower: Lowering) -> Lowering:
        for name in map(qualified, names):
            if name in OPERATORS:
                raise ValueError(f"{name} is registered twice")
            OPERATORS[name] = Operator(name, lower, whole, traits)
        return lower

    return register


def traits_of(name: str) -> Trait:
    """An operator that is not in the table has none."""
    return OPERATORS[name].traits if name in OPERATORS else Trait.NONE


def apply(builder: Builder, name: str, arguments: Sequence[Any]) -> list[Any]:
    """Lowers one call and returns its results."""
    if name not in OPERATORS:
        raise UnsupportedError(f"{name} has no GPU implementation")
    results = OPERATORS[name].lower(builder, *arguments)
    return list(results) if isinstance(results, tuple | list) else [results]
