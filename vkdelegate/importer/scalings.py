"""Decomposed attention scales its queries and keys. Scaling the scores takes no extra pass."""

from __future__ import annotations

from dataclasses import replace

from vkdelegate.compiler.rewrites.matching import Matcher
from vkdelegate.format.graph import Argument, Node, Ref


def scale_scores(matcher: Matcher, node: Node) -> list[Node] | None:
    if node.op != "aten.bmm" or len(node.args) != 2 or len(node.outputs) != 1:
        return None
    first, second = (_factor(matcher, operand) for operand in node.args)
    if first is None or second is None:
        return None
    nodes: list[Node] = []
    operands = tuple(_unscaled(matcher, operand, nodes) for operand in node.args)
    scores = matcher.new_value(like=Ref(node.outputs[0]))
    product = replace(node, args=operands, outputs=(scores.index,))
    return [*nodes, product, replace(node, op="aten.mul.Scalar", args=(scores, first * second))]


def _factor(matcher: Matcher, operand: Argument) -> float | None:
    match isinstance(operand, Ref) and matcher.call(scaled := matcher.viewed(operand)):
        case "aten.mul.Scalar", (Ref() as x, float() as factor):
            return factor if matcher.value(x).dtype is matcher.value(scaled).dtype else None
    return None


def _unscaled(matcher: Matcher, operand: Argument, nodes: list[Node]) -> Argument:
    """The same view of what was scaled. Adds the nodes that make it."""
    path = []
    while isinstance(operand, Ref) and (node := matcher.producer(operand)):
        path.append((node, node.outputs.index(operand.index)))
        operand = node.args[0]
        if node.op == "aten.mul.Scalar":
            break
    for view, position in reversed(path[:-1]):
        outputs = tuple(matcher.new_value(like=Ref(index)).index for index in view.outputs)
        nodes.append(replace(view, args=(operand, *view.args[1:]), outputs=outputs))
        operand = Ref(outputs[position])
    return operand
