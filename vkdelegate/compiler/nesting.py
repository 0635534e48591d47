"""Makes one node of each branch and loop, with its bodies as graphs of their own.

A body takes in what depends on its start, and what nothing else needs. It has its own copy of all
that is made of constants alone, so that its products still see how their weights are stored.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from vkdelegate.format import flow
from vkdelegate.format.blob_checks import damaged
from vkdelegate.format.flow import Body
from vkdelegate.format.graph import Graph, Node, Ref, Role, Value
from vkdelegate.ops.table import traits_of
from vkdelegate.ops.traits import Trait

MAX_DEPTH = 32

_MALFORMED = "a branch or a loop is malformed"


def nest(graph: Graph) -> Graph:
    if not any(node.op in flow.MARKERS for node in graph.nodes):
        return graph
    graph = replace(graph, values=graph.values.copy())
    results = [*graph.outputs, *(new for _, new in graph.updates)]
    nodes, given = _Nester(graph).close(graph.nodes, results)
    if any(i not in graph.inputs and graph.values[i].role is not Role.STATE for i in given):
        raise damaged("it uses a value outside the branch or the loop that makes it")
    return replace(graph, nodes=nodes)


def draws(node: Node) -> bool:
    """Whether its results differ each time, for the same operands."""
    inner = (each for body in flow.bodies_in(node) for each in body.graph.nodes)
    return Trait.RANDOM in traits_of(node.op) or any(map(draws, inner))


class _Nester:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers = {index: node for node in graph.nodes for index in node.outputs}
        self._constants = {i for i, each in enumerate(graph.values) if each.role is Role.CONSTANT}
        self._fixed = set(self._constants)
        for node in graph.nodes:
            is_plain = node.op not in flow.MARKERS and not draws(node)
            if is_plain and self._fixed.issuperset(node.inputs()):
                self._fixed.update(node.outputs)
        self._depths: dict[Body, int] = {}

    def close(self, nodes: list[Node], results: list[int]) -> tuple[list[Node], list[int]]:
        """The nodes that make these results, nested, and the values that those must be given."""
        while end := next((node for node in nodes if node.op in flow.BODIES), None):
            nodes = self._nest(nodes, end, results)
        nodes = _needed(nodes, results)
        read, made = dict[int, None](), set(self._constants)
        for node in nodes:
            read |= dict.fromkeys(index for index in node.inputs() if index not in made)
            made.update(node.outputs)
            if node.op == flow.ENTER:
                raise damaged(_MALFORMED)
        return nodes, [*read | dict.fromkeys(index for index in results if index not in made)]

    def _nest(self, nodes: list[Node], end: Node, results: list[int]) -> list[Node]:
        """The same nodes, with one in place of `end` and its bodies."""
        taken: set[int] = set()  # nodes go by their identities
        reading: list[Node] = []  # what reads the predicate

        def body(name: Ref, own: Sequence[Any], carries: int = 0) -> tuple[Any, ...]:
            start, outputs = self._start(name), _indices(own)
            if id(start) in taken:
                raise damaged(_MALFORMED)
            elsewhere = [*results, *_without(end.inputs(), outputs)]
            members = _members(nodes, start, end, outputs, elsewhere)
            fixed = {id(node) for node in nodes if not self._fixed.isdisjoint(node.outputs)}
            taken.update(members - fixed, [id(start)])
            inside = [node for node in nodes if id(node) in members or id(node) in fixed]
            if end.op == flow.WHILE:
                outputs[-1] = self._number(own[-1], inside).index
            return self._body(start, inside, outputs, carries)

        match end.op, end.args:
            case flow.COND, (Ref() as holds, Ref() as one, (*first,), Ref() as other, (*second,)):
                counts, op = {len(first), len(second)}, flow.BRANCH
                args = self._number(holds, reading), *body(one, first), *body(other, second)
            case flow.SCAN, (Ref() as name, (*own,), int(carries)) if 0 <= carries <= len(own):
                counts, op = {len(own)}, flow.FOR_EACH
                args = *body(name, own, carries), carries
            case flow.WHILE, (
                Ref() as holds,
                Ref() as name,
                (*own, last),
                int(most),
                bool(unrolled),
            ):
                counts, op = {len(own)}, flow.REPEAT
                inside = body(name, [*own, last], len(own))
                args = self._number(holds, reading), *inside, most, unrolled
            case _:
                raise damaged(_MALFORMED)
        if counts != {len(end.outputs)}:
            raise damaged(_MALFORMED)
        whole = [*reading, Node(op, args, end.outputs, end.layer, end.source)]
        kept = (node for node in nodes if id(node) not in taken)
        return [each for node in kept for each in (whole if node is end else [node])]

    def _start(self, name: Ref) -> Node:
        match self._producers.get(name.index):
            case Node(flow.ENTER, ((*whole,), (*rows,)), (first, *inside)) as start:
                if first == name.index and len(inside) == len(_indices([*whole, *rows])):
                    return start
        raise damaged(_MALFORMED)

    def _body(
        self, start: Node, members: list[Node], outputs: list[int], carries: int
    ) -> tuple[Body, tuple[Ref, ...]]:
        """With its operands: the carries, the tensors that it takes by rows, and the others."""
        whole, rows = list[Any](start.args)
        if carries > len(whole):
            raise damaged(_MALFORMED)
        operands = dict(zip(start.outputs[1:], (*whole, *rows)))
        varying = [*operands][:carries] + [*operands][len(whole) :]
        nodes, given = self.close(members, outputs)
        inputs = [*varying, *(index for index in given if index not in varying)]
        graph = Graph(
            self._graph.values, nodes, inputs, outputs, checks_inputs=False, checks_outputs=False
        )
        body = Body(graph, len(varying))
        inner = (self._depths[each] for node in nodes for each in flow.bodies_in(node))
        self._depths[body] = 1 + max(inner, default=0)
        if self._depths[body] > MAX_DEPTH:
            raise damaged(f"its branches and loops nest more than {MAX_DEPTH} deep")
        return body, tuple(operands.get(i, Ref(i)) for i in inputs)

    def _number(self, tensor: Ref, nodes: list[Node]) -> Ref:
        """The number in a predicate, which the host may know already. Adds what reads it."""
        values = self._graph.values
        match self._producers.get(tensor.index):
            case Node("aten.scalar_tensor", (Ref() as number, *_)):
                return number
        number = Ref(self._graph.add_value(Value("", values[tensor.index].dtype, role=Role.SCALAR)))
        nodes.append(Node("aten._local_scalar_dense", (tensor,), (number.index,)))
        return number


def _indices(arguments: Sequence[Any]) -> list[int]:
    if not all(isinstance(each, Ref) for each in arguments):
        raise damaged(_MALFORMED)
    return [each.index for each in arguments]


def _without(items: Iterable[int], once_each: Iterable[int]) -> list[int]:
    left = list(items)
    for item in once_each:
        left.remove(item)
    return left


def _members(
    nodes: list[Node], start: Node, end: Node, results: Collection[int], elsewhere: Iterable[int]
) -> set[int]:
    """The identities of a body's nodes. `elsewhere` has values that it cannot keep to itself."""
    dependent, members = set(start.outputs), set[int]()
    for node in nodes:
        if node is not end and not dependent.isdisjoint(node.inputs()):
            dependent.update(node.outputs)
            members.add(id(node))
    inside, outside = set(results), set(elsewhere)
    for node in reversed(nodes):
        is_its_own = not inside.isdisjoint(node.outputs) and outside.isdisjoint(node.outputs)
        if is_its_own and node is not start:
            members.add(id(node))
        if node is not end:
            (inside if id(node) in members else outside).update(node.inputs())
    return members


def _needed(nodes: list[Node], results: Iterable[int]) -> list[Node]:
    """Those without results are checks."""
    wanted, found = set(results), []
    for node in reversed(nodes):
        if not node.outputs or not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs())
            found.append(node)
    return found[::-1]
