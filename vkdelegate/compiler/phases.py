"""Cuts a graph where the host must read a number that depends on data.

Lowering puts off each call that needs such a number, and all that depends on that call. The phase
then ends early. Its results are the inputs of a plain graph of what is left, its rest.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from vkdelegate.compiler.nesting import draws
from vkdelegate.format.executable import Rest
from vkdelegate.format.flow import NESTED
from vkdelegate.format.graph import Graph, Node, Role
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ir.unread import Padded, Unread


class Rests:
    """Gives the same object each time that a graph is cut in the same place."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[Hashable, Rest] = {}

    def after(self, values: Mapping[int, Any], put_off: Mapping[int, str]) -> Rest | None:
        """What is left, if anything. `put_off` has nodes by position, the first ones with a reason.

        State is updated in the last phase, unless that has happened in place.
        """
        graph, redone = self._graph, self._redone(values)
        updates = [(old, new) for old, new in graph.updates if values.get(new) is not values[old]]
        wanted = {*graph.outputs, *(new for _, new in updates)}
        is_done = all(index in values and not _is_rounded(values[index]) for index in wanted)
        if is_done and all(graph.nodes[at].outputs for at in put_off):
            return None
        positions, made, call = [], set[int](), None
        for at, node in reversed(list(enumerate(graph.nodes))):
            is_needed = not node.outputs or not wanted.isdisjoint(node.outputs)
            if is_needed and (at in put_off or at in redone):
                positions.append(at)
                made.update(node.outputs)
                wanted.update(node.inputs())
        positions.reverse()
        if ready := [
            at for at in positions if at in put_off and _is_ready(graph.nodes[at], values)
        ]:
            positions.remove(ready[0])
            call = graph.nodes[ready[0]]
            wanted = {*graph.outputs, *(new for _, new in updates)}
            wanted.update(index for at in positions for index in graph.nodes[at].inputs())
        held = Role.CONSTANT, Role.STATE
        carried = [i for i in sorted(wanted - made) if graph.values[i].role not in held]
        key = tuple(positions), tuple(carried), tuple(ready), tuple(updates)
        if key not in self._known:
            rest = replace(
                graph,
                nodes=[graph.nodes[at] for at in positions],
                inputs=[*carried, *(call.outputs if call else ())],
                updates=updates,
                checks_inputs=False,
            )
            reasons = (put_off[at] for at in (*ready, *positions) if put_off.get(at))
            self._known[key] = Rest(rest, next(reasons, _EXACTLY), call)
        return self._known[key]

    def _redone(self, values: Mapping[int, Any]) -> set[int]:
        """The nodes whose results are not handed on: views of weights, and rounded numbers."""
        graph, found = self._graph, set[int]()
        fixed = {i for i, value in enumerate(graph.values) if value.role is Role.CONSTANT}
        for at, node in enumerate(graph.nodes):
            results = [values.get(index) for index in node.outputs]
            if any(map(_is_rounded, results)):
                found.add(at)
            elif draws(node) or node.op in NESTED:
                continue
            elif results and fixed.issuperset(node.inputs()) and _are_tensors(results):
                found.add(at)
                fixed.update(node.outputs)
        return found


_EXACTLY = "it returns a float that Python computes from .item()"


def handed_on(rest: Rest) -> list[int]:
    """The values that the phase before it ends with."""
    if rest.call is None:
        return rest.graph.inputs
    return [*(i for i in rest.graph.inputs if i not in rest.call.outputs), *rest.call.inputs()]


def _is_ready(node: Node, values: Mapping[int, Any]) -> bool:
    """Whether this is a branch or a loop that would need the host in the next phase too."""
    return node.op in NESTED and all(
        index in values and not (_is_rounded(values[index]) or isinstance(values[index], Padded))
        for index in node.inputs()
    )


def _is_rounded(value: object) -> bool:
    return isinstance(value, Unread) and value.is_rounded


def _are_tensors(results: list[Any]) -> bool:
    return all(isinstance(each, Tensor) for each in results)
