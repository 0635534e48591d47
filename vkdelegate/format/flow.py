"""Branches and loops in a plain graph. docs/file-format.md defines the operators.

In a file, a body is ordinary nodes. It starts with `ENTER`, whose first result names it to the call
that ends it.
"""

from __future__ import annotations

from dataclasses import dataclass

from vkdelegate.format.graph import Graph, Node

ENTER = "vkdelegate.enter"
COND = "vkdelegate.cond"
SCAN = "vkdelegate.scan"
WHILE = "vkdelegate.while_loop"

# For each body of a call, the argument that names it. Its results are the next one.
BODIES = {COND: (1, 3), SCAN: (0,), WHILE: (1,)}
MARKERS = (ENTER, *BODIES)

# What the compiler makes of them. Each `Body` is followed by its operands, and `holds` is a number.
BRANCH = "branch"  # holds, body, operands, other body, its operands
FOR_EACH = "scan"  # body, operands, how many are carries
REPEAT = "loop"  # holds, body, operands, max_turns, unrolled. Its last result is the next `holds`.
NESTED = (BRANCH, FOR_EACH, REPEAT)


@dataclass(frozen=True, eq=False)
class Body:
    graph: Graph
    varying: int  # how many of its inputs differ from turn to turn: the carries, then the rows


def bodies_in(node: Node) -> list[Body]:
    return [each for each in list[object](node.args) if isinstance(each, Body)]


def endless(loop: Node) -> str:
    place = f" at {loop.source}" if loop.source else ""
    return f"the loop{place} did not end within the max_turns={loop.args[3]} of its export"
