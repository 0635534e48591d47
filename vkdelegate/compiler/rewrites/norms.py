"""Finds RMS norms, written out or not, so that the product that follows can absorb them."""

from __future__ import annotations

from dataclasses import replace

from vkdelegate.compiler.rewrites.matching import Matcher
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Node, Ref


def fuse_rms_norm(matcher: Matcher, node: Node) -> list[Node] | None:
    found: tuple[Argument, ...] | None = None
    match node.op, node.args:
        case "aten.rms_norm", (Ref() as x, (_,), Ref() | None as gain, float() as epsilon):
            found = x, gain, epsilon
        case "aten.mul.Tensor", (Ref() as left, Ref() as right):
            orders = (left, right), (right, left)
            options = (find(matcher, *each) for find in (_written_out, _gained) for each in orders)
            found = next(filter(None, options), None)
    return [replace(node, op="fused.rms_norm", args=found)] if found else None


def _written_out(matcher: Matcher, x: Ref, factor: Ref) -> tuple[Argument, ...] | None:
    """x * rsqrt(mean(x ** 2, -1, keepdim=True) + epsilon)"""
    match matcher.call(factor):
        case "aten.rsqrt", (padded,):
            match matcher.call(padded):
                case "aten.add.Tensor", (mean, float() as epsilon, 1):
                    if _is_mean_square(matcher, mean, x):
                        return x, None, epsilon
    return None


def _is_mean_square(matcher: Matcher, mean: Argument, x: Ref) -> bool:
    match matcher.call(mean):
        case "aten.mean.dim", (squares, (-1,), True, None):
            squaring = ("aten.pow.Tensor_Scalar", (x, 2)), ("aten.mul.Tensor", (x, x))
            return matcher.call(squares) in squaring and matcher.value(x).dtype is DType.FLOAT32
    return False


def _gained(matcher: Matcher, unit: Ref, gain: Ref) -> tuple[Argument, ...] | None:
    is_vector = matcher.is_constant(gain) and len(matcher.value(gain).shape) == 1
    match matcher.call(unit):
        case "fused.rms_norm", (Ref() as x, None, epsilon) if is_vector:
            if matcher.value(x).dtype is matcher.value(gain).dtype is DType.FLOAT32:
                return x, gain, epsilon
    return None
