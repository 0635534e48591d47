"""A plain graph, with what else is known of its values."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from math import inf, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.format.dtypes import HALF_MAX, DType
from vkdelegate.format.graph import Argument, Graph, Node, Ref, Role
from vkdelegate.ops.table import traits_of
from vkdelegate.ops.traits import Trait

HALF_TINY = 2.0**-14  # the smallest number that has all of half's digits
_SHORT_PRODUCT = 16  # a product over so few terms is arithmetic on coordinates, not a layer


@dataclass
class Evidence:
    """Values go by their indices. Of an update, the first may be an input that is changed in place.

    Only the graph is needed. The less else is known, the more keeps float32.
    """

    graph: Graph
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)  # of constants and state
    folded: set[int] = field(default_factory=set)  # results of calls that are only here as history
    wide: set[int] = field(default_factory=set)  # for reasons outside this graph
    exact: set[int] = field(default_factory=set)  # likewise
    kept: set[int] = field(default_factory=set)  # results of modules that are to be left alone
    large: set[int] = field(default_factory=set)  # seen to come near half's limit, or to pass it
    carries: list[tuple[int, int]] = field(default_factory=list)  # before and after a loop's turn

    @cached_property
    def producers(self) -> dict[int, Node]:
        return {index: node for node in self.graph.nodes for index in node.outputs}

    def is_float(self, index: int) -> bool:
        return self.graph.values[index].dtype.is_float

    def is_float32(self, index: int) -> bool:
        value = self.graph.values[index]
        return value.dtype is DType.FLOAT32 and value.role is not Role.SCALAR

    def floats(self, node: Node) -> list[int]:
        return [index for index in node.inputs() if self.is_float(index)]

    def count(self, index: int) -> int | None:
        return prod(self.shapes[index]) if index in self.shapes else None

    def is_constant(self, index: int) -> bool:
        return index in self.ranges and self.graph.values[index].role is not Role.STATE

    def is_vector(self, index: int) -> bool:
        return index in self.shapes and sum(size > 1 for size in self.shapes[index]) <= 1

    def peak(self, index: int) -> float:
        lowest, highest = self.ranges.get(index, (-inf, inf))
        return max(-lowest, highest)

    def number(self, argument: Argument) -> float | None:
        """The number that an argument is, also where ExecuTorch has made a tensor of it."""
        while isinstance(argument, Ref):
            if self.is_constant(argument.index) and self.count(argument.index) == 1:
                return self.ranges[argument.index][0]
            node = self.producers.get(argument.index)
            argument = nth(node, 0) if node and node.op == "aten._to_copy" else None
        return argument if isinstance(argument, int | float) else None

    def is_layer(self, node: Node) -> bool:
        if not has(node, Trait.PRODUCT):
            return has(node, Trait.LAYER)
        factor = nth(node, 1 if has(node, Trait.BIAS_FIRST) else 0)
        shape = self.shapes.get(factor.index) if isinstance(factor, Ref) else None
        return not shape or shape[-1] > _SHORT_PRODUCT


def finite_range(elements: NDArray[Any]) -> tuple[float, float]:
    """The lowest and the highest finite element. Half holds infinities and NaN as they are."""
    if elements.size == 0:
        return 0.0, 0.0
    lowest, highest = float(elements.min()), float(elements.max())
    is_finite = -inf < lowest and highest < inf
    return (lowest, highest) if is_finite else finite_range(elements[np.isfinite(elements)])


def is_beyond_half(magnitude: float) -> bool:
    return 0 < magnitude < HALF_TINY or HALF_MAX < magnitude < inf


def has(node: Node, traits: Trait) -> bool:
    """Whether the node's operator has any of these."""
    return bool(traits_of(node.op) & traits)


def function(node: Node) -> str:
    """The operator's name without its overload."""
    return ".".join(node.op.split(".")[:2])


def nth(node: Node, position: int) -> Argument:
    return node.args[position] if position < len(node.args) else None


def only_moves(node: Node) -> bool:
    return has(node, Trait.VIEW | Trait.MOVES) or (
        has(node, Trait.ACCUMULATES) and not nth(node, 3)
    )
