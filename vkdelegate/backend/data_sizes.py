"""Sizes and numbers that depend on data. torch calls their symbols unbacked."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

import sympy
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from vkdelegate.backend import calls
from vkdelegate.backend.conditions import SIZE_ASSERTION
from vkdelegate.backend.symbols import SYMBOLIC, Sample, depends_on_data, hints, numbers_in

_GUESSES = 12, 1, 240, 2, 0  # the larger ones have many divisors
_ASSERTED = re.compile(r"expression (.*) on node", re.DOTALL)


def samples(values: Iterable[Any]) -> Iterator[Sample]:
    """Some values that the data in these might give, at which to try a call."""
    numbers = [n for value in values for n in numbers_in(value) if depends_on_data(n)]
    symbols = sorted({s for n in numbers for s in free_unbacked_symbols(n)}, key=str)
    if not symbols:
        yield {}
        return
    environment = numbers[0].node.shape_env
    limits = {each: environment.bound_sympy(each) for each in symbols}
    for guess in _GUESSES:
        sample = {s: sympy.S(min(max(guess, r.lower), r.upper)) for s, r in limits.items()}
        yield sample
        if solved := _meeting_equations(environment, sample):
            yield solved


def _meeting_equations(environment: Any, sample: Sample) -> Sample | None:
    """Such as that the parts of a split add up."""
    solved = dict(sample)
    asserted = [
        e.expr for waiting in environment.deferred_runtime_asserts.values() for e in waiting
    ]
    for equation in (environment.replace(e) for e in asserted if isinstance(e, sympy.Eq)):
        unknown = [each for each in sample if each in equation.free_symbols]
        if unknown and isinstance(equation, sympy.Eq):
            others = {each: value for each, value in solved.items() if each != unknown[-1]}
            gap = (equation.lhs - equation.rhs).xreplace(others | hints(environment))
            offset, term = gap.as_coeff_Add()
            scale, symbol = term.as_coeff_Mul()
            if symbol == unknown[-1] and (-offset / scale).is_Integer:
                solved[symbol] = -offset / scale
    return None if solved == sample else solved


def checks_on_data(graph: Graph) -> list[Node]:
    """The assertions, such as `torch._check` makes, that the inputs' sizes do not settle."""
    from_data = set[Node]()
    for node in graph.nodes:
        if _reads_data(node) or not from_data.isdisjoint(node.all_input_nodes):
            from_data.add(node)
    return [n for n in graph.nodes if n in from_data and calls.name_of(n) == SIZE_ASSERTION]


def _reads_data(node: Node) -> bool:
    """A check that a size equals some number leaves only that number in its symbol."""
    return calls.name_of(node) == calls.ITEM or any(
        isinstance(number, SYMBOLIC) and free_unbacked_symbols(number.node._expr)
        for result in calls.results(node)
        for number in numbers_in(result)
    )


def describe_check(node: Node) -> str:
    """Such as `n <= 64 (from model.py:12)`."""
    found = _ASSERTED.search(str(node.args[1]))
    text = re.sub(r"\bz?uf?(\d+)\b", r"n\1", found[1] if found else str(node.args[1]))[:400]
    source = calls.source_of(node)
    return f"{text} (from {source})" if source else text
