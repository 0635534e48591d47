"""Finds the operands that the body of a branch or a loop changes in place."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from vkdelegate.backend import calls


def attribute(module: GraphModule, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def changed_by(body: GraphModule, first: int = 0) -> list[int]:
    """Which of its arguments it writes to, counting from the one at `first`."""
    written = {_base(each) for node in body.graph.nodes for each in _written_by(body, node)}
    arguments = body.graph.find_nodes(op="placeholder")
    return [at for at, each in enumerate(arguments[first:]) if each in written]


def _written_by(module: GraphModule, node: Node) -> Iterator[Node]:
    if target := calls.overload(node):
        for at, parameter in enumerate(target._schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                given = node.args[at] if at < len(node.args) else node.kwargs.get(parameter.name)
                yield from _nodes_in(given)
    for inner in (each for each in node.all_input_nodes if each.op == "get_attr"):
        if isinstance(body := attribute(module, inner), GraphModule):
            # Each such call ends with the operands of its bodies.
            operands = pytree.tree_leaves(node.args)
            count = len(body.graph.find_nodes(op="placeholder"))
            yield from _nodes_in([operands[at - count] for at in changed_by(body)])


def _nodes_in(argument: Any) -> list[Node]:
    return [each for each in pytree.tree_leaves(argument) if isinstance(each, Node)]


def is_private(node: Node) -> bool:
    """Whether its one user alone can see it."""
    if node.op != "call_function" or len(node.users) != 1:
        return False
    return _base(node) is node or is_private(node.all_input_nodes[0])


def _base(node: Node) -> Node:
    """The tensor of which this one may be a view."""
    while target := calls.overload(call := calls.producer(node)):
        if not any(result.alias_info for result in target._schema.returns):
            break
        node = call.all_input_nodes[0]
    return node
