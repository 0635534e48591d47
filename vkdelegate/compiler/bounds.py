"""Checks the shapes of a call's inputs and results against what the graph declares."""

from __future__ import annotations

from collections.abc import Sequence

from vkdelegate.errors import FormatError, InputError
from vkdelegate.format.graph import Extent, Graph, Value

Sizes = dict[int, int]  # the number that each symbol stands for in one call


def check_shapes(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> Sizes:
    """`shapes` has an entry for each input. That of a number is empty."""
    seen: dict[int, tuple[int, str]] = {}
    for index, shape in zip(graph.inputs, shapes, strict=True):
        value = graph.values[index]
        wanted = describe_shape(graph, value)
        problem = f"Input {value.name!r} has shape {shape}, but the model takes {wanted}"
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
    return {symbol: number for symbol, (number, _) in seen.items()}


def check_result(graph: Graph, value: Value, shape: tuple[int, ...], sizes: Sizes) -> None:
    """A size that is no simple function of the inputs' has a symbol of its own, and is free."""
    fits = len(shape) == len(value.shape)
    for size, declared in zip(shape, value.shape):
        if not isinstance(declared, Extent):
            fits &= size == declared
        elif declared.symbol in sizes:
            fits &= size == sizes[declared.symbol] * declared.scale + declared.offset
    if not fits:
        raise FormatError(
            f"The model computes {value.name!r} with shape {shape}, but declares "
            f"{describe_shape(graph, value)}. Either the file is damaged, or its export does not "
            "hold for these input sizes. Export it again."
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
