"""Checks the shapes of a call's inputs and results against what the graph declares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vkdelegate.errors import FormatError, InputError
from vkdelegate.format.graph import Extent, Graph, Ref, Role, Value
from vkdelegate.ops import OPERATORS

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


def check_inputs(graph: Graph, inputs: Sequence[Any]) -> None:
    """Runs a graph that only checks sizes, on a method's inputs."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    is_scalar = {index: graph.values[index].role is Role.SCALAR for index in values}
    check_shapes(graph, [() if is_scalar[i] else tuple(each.shape) for i, each in values.items()])
    for node in graph.nodes:
        if node.op not in OPERATORS or OPERATORS[node.op].family != "sizes":
            raise FormatError(f"This release cannot check sizes with {node.op}. Upgrade it.")
        arguments = [values[each.index] if isinstance(each, Ref) else each for each in node.args]
        values.update(zip(node.outputs, [OPERATORS[node.op].lower(None, *arguments)]))


def check_result(graph: Graph, value: Value, shape: Sequence[int | None], sizes: Sizes) -> None:
    """A size of None depends on data."""
    wanted = [_size_in_call(size, sizes) for size in value.shape]
    if _fits(shape, wanted):
        return
    squeezes = (node for node in graph.nodes if node.op.startswith("aten.squeeze"))
    if value.role is Role.TENSOR and any(squeezes) and _fits(shape, wanted, squeezed=True):
        return
    problem = (
        f"The model computes {value.name!r} with shape {shape}, but declares "
        f"{describe_shape(graph, value)}."
    )
    if sizes:
        raise InputError(f"{problem} Its export does not hold for these sizes. Export it for them.")
    raise FormatError(f"{problem} The file is damaged. Export it again.")


def _size_in_call(size: int | Extent, sizes: Sizes) -> int | None:
    """A size that is no simple function of the inputs' has a symbol of its own, and is free."""
    if not isinstance(size, Extent):
        return size
    return sizes[size.symbol] * size.scale + size.offset if size.symbol in sizes else None


def _fits(
    shape: Sequence[int | None], wanted: Sequence[int | None], squeezed: bool = False
) -> bool:
    """With `squeezed`, dimensions of size 1 may be gone: the trace took them for larger."""
    if not wanted:
        return not shape
    agrees = shape and (shape[0] is None or wanted[0] in (shape[0], None))
    if agrees and _fits(shape[1:], wanted[1:], squeezed):
        return True
    return squeezed and wanted[0] in (1, None) and _fits(shape, wanted[1:], squeezed)


def describe_shape(graph: Graph, value: Value) -> str:
    """Such as `(1, 2..512, 64)`."""
    return f"({', '.join(_describe_size(graph, size) for size in value.shape)})"


def _describe_size(graph: Graph, size: int | Extent) -> str:
    if not isinstance(size, Extent):
        return str(size)
    symbol = graph.symbols[size.symbol]
    low, high = sorted(bound * size.scale + size.offset for bound in (symbol.lower, symbol.upper))
    return f"{low}..{high}" + (f" in steps of {abs(size.scale)}" if abs(size.scale) > 1 else "")
