"""Dynamic sizes: their true bounds, and their form in the plain graph."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from vkdelegate.format.blob_checks import MAX_SIZE
from vkdelegate.format.graph import Extent, Symbol

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

Bounds = dict[Any, Symbol]  # by SymPy symbol
Sample = dict[Any, Any]  # a number for each SymPy symbol that stands for data


def example(number: Any, sample: Sample | None = None) -> Any:
    """The value that a size had for the example inputs. Unlike `int()`, this adds no guard."""
    if not isinstance(number, SYMBOLIC):
        return number
    node = number.node
    if sample or node.hint is None:
        return node.pytype(node.expr.xreplace(hints(node.shape_env) | (sample or {})))
    return node.pytype(node.hint)


def type_of(number: Any) -> type:
    kind: type = number.node.pytype if isinstance(number, SYMBOLIC) else type(number)
    return kind


def hints(environment: Any) -> Sample:
    """The example's value of each symbol of the inputs. torch 2.11 has only the second name."""
    name = "backed_var_to_val" if hasattr(environment, "backed_var_to_val") else "var_to_val"
    return dict(getattr(environment, name))


def numbers_in(value: Any) -> Sequence[Any]:
    return value.shape if isinstance(value, torch.Tensor) else (value,)


def depends_on_data(value: Any) -> bool:
    """Whether this number, or this tensor's shape, is only known once the GPU has run."""
    return any(isinstance(n, SYMBOLIC) and free_unbacked_symbols(n) for n in numbers_in(value))


def shape_environment(program: ExportedProgram) -> Any:
    """What torch knows of a program's symbols. One object lasts through all of its lowering."""
    for node in program.graph.find_nodes(op="placeholder"):
        for number in numbers_in(node.meta.get("val")):
            if isinstance(number, SYMBOLIC):
                return number.node.shape_env
    return None


def read_bounds(program: ExportedProgram, *, as_exported: bool) -> Bounds:
    """The bounds of each symbol.

    torch traces as if no size were below 2, and reports that as a lower bound, but does not enforce
    it. Only a named `Dim`, in a program that nothing has retraced, can be taken at its word.
    """
    environment = shape_environment(program)
    if environment is None:
        return {}
    bounds = {}
    for symbol, traced in environment.var_to_range.items():
        if not traced.is_int:
            continue
        limits = program.range_constraints.get(symbol, traced)
        lower, upper = _clip(limits.lower), _clip(limits.upper)
        sources = [source.name for source in environment.var_to_sources.get(symbol, ())]
        names = [environment.source_name_to_debug_name.get(source, "") for source in sources]
        name = next((name for name in names if name.isidentifier()), None)
        if lower == 2 and not (as_exported and name):
            lower = 1
        bounds[symbol] = Symbol(name or str(symbol), lower, upper)
    return bounds


class SymbolTable:
    """Collects the symbols of one graph."""

    def __init__(self, bounds: Bounds) -> None:
        self.symbols: list[Symbol] = []
        self._bounds = bounds
        self._indices: dict[Any, int] = {}
        self._ranges = {key: ValueRanges(each.lower, each.upper) for key, each in bounds.items()}

    def shape(self, tensor: torch.Tensor) -> tuple[int | Extent, ...]:
        return tuple(self._size(size) for size in tensor.shape)

    def always_holds(self, condition: Any) -> bool:
        """Whether the bounds settle this SymPy condition."""
        return bool(self._range(condition).lower is sympy.true)

    def _size(self, size: Any) -> int | Extent:
        expression = size.node.expr if isinstance(size, SYMBOLIC) else sympy.Integer(size)
        if expression.is_number:
            return int(expression)
        for each in free_unbacked_symbols(expression):
            self._ranges[each] = size.node.shape_env.bound_sympy(each)
        offset, term = expression.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        if symbol in self._bounds and scale.is_Integer and scale > 0 and offset.is_Integer:
            return Extent(self._index(symbol), int(scale), int(offset))
        return Extent(self._index(expression))

    def _index(self, expression: Any) -> int:
        if expression not in self._indices:
            self._indices[expression] = len(self.symbols)
            self.symbols.append(self._bounds.get(expression) or self._derive(expression))
        return self._indices[expression]

    def _derive(self, expression: Any) -> Symbol:
        names = {str(key): symbol.name for key, symbol in self._bounds.items()}
        limits = self._range(expression)
        name = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(expression))
        return Symbol(name, _clip(limits.lower), _clip(limits.upper))

    def _range(self, expression: Any) -> Any:
        try:
            return bound_sympy(expression, self._ranges)
        except (ArithmeticError, AssertionError, KeyError, RuntimeError, TypeError):
            return ValueRanges.unknown_int()  # such as a division by a size that may be 0


def _clip(limit: Any) -> int:
    return int(min(max(limit, 0), MAX_SIZE))
