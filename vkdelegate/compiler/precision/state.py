"""Applies the rules to graphs that share state, and so must agree on how it is stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from vkdelegate.compiler.precision.evidence import Evidence, only_moves
from vkdelegate.compiler.precision.rules import Rules
from vkdelegate.format.graph import Role


class Choice(NamedTuple):
    halves: set[int]  # results that may be rounded, and held tensors that may be stored as half
    rescued: set[int]  # those that would be among them, but for the values that were seen large


def choose_halves(graphs: Sequence[Evidence]) -> list[Choice]:
    wide = _recurrent(graphs)
    exact = set(wide)
    while True:
        known = len(wide), len(exact)
        applied = [_apply(evidence, wide, exact) for evidence in graphs]
        if (len(wide), len(exact)) == known:
            break
    halves = [rules.halves(evidence.large) for evidence, rules in zip(graphs, applied)]
    in_full = {
        name
        for evidence, chosen in zip(graphs, halves)
        for index, name in _state(evidence).items()
        if index not in chosen
    }
    return [
        Choice(
            chosen - _named(evidence, in_full),
            rules.halves(()) - chosen if evidence.large else set(),
        )
        for evidence, rules, chosen in zip(graphs, applied, halves)
    ]


def _apply(evidence: Evidence, wide: set[str], exact: set[str]) -> Rules:
    """Adds to `wide` and `exact` the names of the state that this graph shows to be so."""
    updates, exact_state = dict(evidence.graph.updates), _named(evidence, exact)
    written_exactly = [updates[index] for index in exact_state & updates.keys()]
    rules = Rules(evidence, _named(evidence, wide), [*exact_state, *written_exactly])
    for index, name in _state(evidence).items():
        contents = index, updates.get(index, index)
        if any(each in rules.wide or each in evidence.large for each in contents):
            wide.add(name)
        if index in rules.exact:
            exact.add(name)
    return rules


def _state(evidence: Evidence) -> dict[int, str]:
    return {
        index: value.name
        for index, value in enumerate(evidence.graph.values)
        if value.role is Role.STATE and evidence.is_float32(index)
    }


def _named(evidence: Evidence, names: Container[str]) -> set[int]:
    return {index for index, name in _state(evidence).items() if name in names}


def _recurrent(graphs: Sequence[Evidence]) -> set[str]:
    """The state that is computed from its own old contents, where rounding would add up.

    The way back to itself may lead through other state and other methods.
    """
    sources: dict[str, set[tuple[str, bool]]] = defaultdict(set)
    for evidence in graphs:
        for name, found in _sources(evidence).items():
            sources[name] |= found
    recurrent = set()
    for name in list(sources):
        reached, waiting = set[tuple[str, bool]](), [(name, False)]
        while waiting:
            state, computed = waiting.pop()
            further = {(source, computed or step) for source, step in sources[state]} - reached
            reached |= further
            waiting += further
        if (name, True) in reached:
            recurrent.add(name)
    return recurrent


def _sources(evidence: Evidence) -> dict[str, frozenset[tuple[str, bool]]]:
    """The state that each update is made of, and whether by more than moving elements."""
    state = _state(evidence)
    made_of = {index: frozenset({(name, False)}) for index, name in state.items()}
    for node in evidence.graph.nodes if state else ():
        found = frozenset().union(*(made_of.get(index, ()) for index in node.inputs()))
        if not only_moves(node):
            found = frozenset((name, True) for name, _ in found)
        made_of.update(dict.fromkeys(filter(evidence.is_float, node.outputs), found))
    return {
        state[old]: made_of.get(new, frozenset())
        for old, new in evidence.graph.updates
        if old in state
    }
