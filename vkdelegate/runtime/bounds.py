"""Checks the shapes of a call's inputs against what the graph was exported for."""

from __future__ import annotations

from collections.abc import Sequence

from vkdelegate.errors import InputError
from vkdelegate.format.graph import Extent, Graph, Value


def check_shapes(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> None:
    """`shapes` has an entry for each input. That of a size passed as a number is the number."""
    seen: dict[int, tuple[int, str]] = {}
    for index, shape in zip(graph.inputs, shapes, strict=True):
        value = graph.values[index]
        problem = f"Input {value.name!r} has shape {shape}, but the model takes {describe_shape(graph, value)}"
        if len(shape) != len(value.shape):
            raise InputError(f"{problem}.")
        for dim, (size, declared) in enumerate(zip(shape, value.shape, strict=True)):
            if not isinstance(declared, Extent):
                if size != declared:
                    raise InputError(f"{problem}. To vary a size, export with dynamic_shapes.")
                continue
            symbol = graph.symbols[declared.symbol]
            number, rest = divmod(size - declared.offset, declared.scale)
            if rest or not symbol.lower <= number <= symbol.upper:
                raise InputError(
                    f"{problem}. Dimension {dim} is outside those bounds; export with wider ones."
                )
            first, place = seen.setdefault(
                declared.symbol, (number, f"dimension {dim} of {value.name!r}")
            )
            if first != number:
                expected = first * declared.scale + declared.offset
                raise InputError(
                    f"{problem}. Dimension {dim} must be {expected} to agree with {place}."
                )


def describe_shape(graph: Graph, value: Value) -> str:
    """Such as `(1, 2..512, 64)`."""
    return f"({', '.join(_describe_size(graph, size) for size in value.shape)})"


def _describe_size(graph: Graph, size: int | Extent) -> str:
    if not isinstance(size, Extent):
        return str(size)
    symbol = graph.symbols[size.symbol]
    low, high = sorted(bound * size.scale + size.offset for bound in (symbol.lower, symbol.upper))
    return f"{low}..{high}" + (f" in steps of {abs(size.scale)}" if abs(size.scale) > 1 else "")
