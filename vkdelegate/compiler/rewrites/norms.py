"""Recognizes RMS norms, written out or not, so that the product that follows can absorb them."""

from __future__ import annotations

from dataclasses import replace

from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Graph, Node, Ref, Role


def recognize_norms(graph: Graph) -> list[Node]:
    """The graph's nodes. Those that a norm no longer needs are dropped later, as dead steps."""
    finder = _Finder(graph)
    return [finder.rewrite(node) for node in graph.nodes]


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._values = graph.values
        self._producers: dict[int, Node] = {}

    def rewrite(self, node: Node) -> Node:
        found = self._whole(node) or self._written_out(node) or self._with_gain(node)
        if found:
            node = replace(node, op="fused.rms_norm", args=found)
        self._producers.update(dict.fromkeys(node.outputs, node))
        return node

    def _whole(self, node: Node) -> tuple[Argument, ...] | None:
        match node.op, node.args:
            case "aten.rms_norm", (Ref() as x, (_,), Ref() | None as gain, float() as epsilon):
                return x, gain, epsilon
        return None

    def _written_out(self, node: Node) -> tuple[Argument, ...] | None:
        """x * rsqrt(mean(x ** 2, -1, keepdim=True) + epsilon)"""
        for x, factor in _factors(node):
            match self._call(factor):
                case "aten.rsqrt", (Ref() as padded,):
                    match self._call(padded):
                        case "aten.add.Tensor", (Ref() as mean, float() as epsilon, 1):
                            if self._is_mean_square(mean, x):
                                return x, None, epsilon
        return None

    def _is_mean_square(self, mean: Ref, x: Ref) -> bool:
        match self._call(mean):
            case "aten.mean.dim", (Ref() as squares, (-1,), True, None):
                forms = (("aten.pow.Tensor_Scalar", (x, 2)), ("aten.mul.Tensor", (x, x)))
                return self._call(squares) in forms and self._is_float32(x)
        return False

    def _with_gain(self, node: Node) -> tuple[Argument, ...] | None:
        for unit, gain in _factors(node):
            value = self._values[gain.index]
            is_vector = value.role is Role.CONSTANT and len(value.shape) == 1
            match self._call(unit):
                case "fused.rms_norm", (Ref() as x, None, epsilon):
                    if is_vector and self._is_float32(x) and self._is_float32(gain):
                        return x, gain, epsilon
        return None

    def _call(self, value: Ref) -> tuple[str, tuple[Argument, ...]] | None:
        node = self._producers.get(value.index)
        return None if node is None else (node.op, node.args)

    def _is_float32(self, value: Ref) -> bool:
        return self._values[value.index].dtype is DType.FLOAT32


def _factors(node: Node) -> list[tuple[Ref, Ref]]:
    """The operands of a product of two values, in both orders."""
    match node.op, node.args:
        case "aten.mul.Tensor", (Ref() as left, Ref() as right):
            return [(left, right), (right, left)]
    return []
