"""The one table of operators, which the partitioner and the runtime both ask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ir.unread import NeedsHost, Padded, holds_unread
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


class TypeRules:
    """Lowerings that stand in for ATen operators' own, in calls with a type that shaders lack."""

    def __init__(self) -> None:
        self._rules: dict[str, Callable[..., Any]] = {}

    def __call__(self, *names: str) -> Callable[[Lowering], Lowering]:
        def register(lower: Lowering) -> Lowering:
            self._rules.update(dict.fromkeys(map(qualified, names), lower))
            return lower

        return register

    def otherwise(self, lower: Lowering) -> Lowering:
        """Registers what takes the builder, name and arguments of any other call."""
        self._otherwise = lower
        return lower

    def apply(self, builder: Builder, name: str, arguments: Sequence[Any]) -> Any:
        rule = self._rules.get(name)
        return rule(builder, *arguments) if rule else self._otherwise(builder, name, arguments)


OPERATORS: dict[str, Operator] = {}
for_complex, for_float64 = TypeRules(), TypeRules()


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
    results = lower_call(builder, name, *arguments)
    return list(results) if isinstance(results, tuple | list) else [results]


def lower_call(builder: Builder, name: str, *arguments: Any) -> Any:
    """By the operator's own lowering, or by the rules of the types that it is given."""
    types = _composite_types(arguments)
    if not types or Trait.TAKES_ANY_TYPE in OPERATORS[name].traits:
        return OPERATORS[name].lower(builder, *arguments)
    if holds_unread(arguments):
        raise NeedsHost
    rules = for_complex if any(each.is_complex for each in types) else for_float64
    results = rules.apply(builder, name, arguments)
    return results[0] if isinstance(results, list) and len(results) == 1 else results


def _composite_types(arguments: Sequence[Any]) -> list[DType]:
    found = []
    for each in arguments:
        tensor = each.tensor if type(each) is Padded else each
        dtype = tensor.dtype if type(tensor) is Tensor else each
        if type(each) in (tuple, list):
            found += _composite_types(each)
        elif type(dtype) is DType and dtype.is_composite:
            found.append(dtype)
    return found
