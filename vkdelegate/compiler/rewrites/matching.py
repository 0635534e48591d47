"""The one way to find a pattern in a plain graph and replace it.

A rule is a function of a `Matcher` and a node. It looks back from the node with `match` statements,
and returns the nodes to put in its place, or None. It removes nothing: the nodes that lose their
readers become steps that fusion drops.

Rules run once, before any shape is known. Where shapes decide, a rule hands the tensors in question
to a `fused.` operator, which falls back on the plain call if they do not suit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

from vkdelegate.format.graph import Graph, Node, Ref, Role, Value
from vkdelegate.ops.table import traits_of
from vkdelegate.ops.traits import Trait

Rule: TypeAlias = "Callable[[Matcher, Node], Sequence[Node] | None]"


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """Applies each rule in turn to every node. A rule may make the results of later nodes."""
    for rule in rules:
        matcher = Matcher(graph)
        for node in graph.nodes:
            if not matcher.is_made(node):
                for each in (matcher.is_plain(node) and rule(matcher, node)) or (node,):
                    matcher.keep(each)
        graph = matcher.rewritten
    return graph


class Matcher:
    """What a rule may ask. It sees the earlier nodes as they have been rewritten."""

    def __init__(self, graph: Graph) -> None:
        self.rewritten = replace(graph, nodes=[], values=graph.values.copy())
        self._graph = graph
        self._producers: dict[int, Node] = {}
        self._has_composites = any(value.dtype.is_composite for value in graph.values)

    def keep(self, node: Node) -> None:
        if not self.is_made(node):
            self.rewritten.nodes.append(node)
            self._producers.update(dict.fromkeys(node.outputs, node))

    def is_made(self, node: Node) -> bool:
        return bool(node.outputs) and node.outputs[0] in self._producers

    def is_plain(self, node: Node) -> bool:
        """No pattern holds a call on float64 or on complex numbers."""
        values = self.rewritten.values
        return not self._has_composites or not any(
            values[index].dtype.is_composite for index in (*node.inputs(), *node.outputs)
        )

    def value(self, ref: Ref) -> Value:
        return self.rewritten.values[ref.index]

    def new_value(self, like: Ref) -> Ref:
        return Ref(self.rewritten.add_value(Value("", self.value(like).dtype)))

    def is_constant(self, argument: object) -> bool:
        return isinstance(argument, Ref) and self.value(argument).role is Role.CONSTANT

    def is_number(self, argument: object) -> bool:
        if isinstance(argument, Ref):
            return self.value(argument).role is Role.SCALAR
        return isinstance(argument, int | float)

    def producer(self, ref: Ref) -> Node | None:
        """The node that makes a value, also if it is still to come."""
        node = self._producers.get(ref.index) or self._first_producers.get(ref.index)
        return node if node and self.is_plain(node) else None

    def call(self, argument: object) -> tuple[str, tuple[Any, ...]] | None:
        """The operator and the arguments that made a value."""
        node = self._producers.get(argument.index) if isinstance(argument, Ref) else None
        return (node.op, node.args) if node and self.is_plain(node) else None

    def readers(self, ref: Ref) -> list[Node]:
        """The nodes that read a value and are still to come."""
        return [node for node in self._readers[ref.index] if not self.is_made(node)]

    def viewed(self, ref: Ref) -> Ref:
        """The value of which this one is a view, or else itself."""
        while True:
            match self.call(ref):
                case op, (Ref() as x, *_) if Trait.VIEW in traits_of(op) or op == "aten.clone":
                    ref = x
                case "aten._to_copy", (Ref() as x, dtype, *_) if dtype in (
                    None,
                    self.value(x).dtype,
                ):
                    ref = x
                case _:
                    return ref

    @cached_property
    def _first_producers(self) -> dict[int, Node]:
        return {index: node for node in self._graph.nodes for index in node.outputs}

    @cached_property
    def _readers(self) -> dict[int, list[Node]]:
        readers = defaultdict(list)
        for node in self._graph.nodes:
            for index in set(node.inputs()):
                readers[index].append(node)
        return readers
