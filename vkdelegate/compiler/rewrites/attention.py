"""Finds attention that arrives as two products and a softmax, for flash attention to run."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from vkdelegate.compiler.rewrites.matching import Matcher
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Node, Ref

_PRODUCTS = ("aten.matmul", "aten.bmm")
_SCALINGS = {
    "aten.mul.Tensor": 1,
    "aten.mul.Scalar": 1,
    "aten.div.Tensor": -1,
    "aten.div.Scalar": -1,
}


def fuse_attention(matcher: Matcher, node: Node) -> list[Node] | None:
    if node.op not in _PRODUCTS or len(node.args) != 2:
        return None
    trail = _Trail(matcher)
    scores, is_safe = _softmax_input(trail, node.args[0])
    biases: list[Argument] = []
    scalings: list[Argument] = []
    while True:
        match trail.back(scores):
            case "aten.add.Tensor", (x, Ref() as addend, 1) if (
                not scalings and not matcher.is_number(addend)
            ):
                biases.append((addend, matcher.viewed(scores)))
                scores = x
            case op, (x, number) if op in _SCALINGS and matcher.is_number(number):
                scores = x
                scalings.insert(0, (number, _SCALINGS[op]))
            case op, (query, keys) if op in _PRODUCTS:
                first = matcher.producer(matcher.viewed(scores))
                assert first is not None
                half, fast = node.half and first.half, node.fast and first.fast
                query, keys = (_unscaled(matcher, each, half, scalings) for each in (query, keys))
                found = query, keys, tuple(scalings), tuple(biases), is_safe
                arguments = *node.args, *found, tuple(trail.views), tuple(trail.reductions)
                return [replace(node, op="fused.attention", args=arguments, half=half, fast=fast)]
            case _:
                return None


def _unscaled(matcher: Matcher, operand: Ref, half: bool, scalings: list[Argument]) -> Ref:
    """Scaling the scores takes no pass of its own. But half may hold only the scaled operand."""
    match matcher.producer(operand):
        case Node(op, (Ref() as x, number)) as scaling if op in _SCALINGS:
            are_float32 = matcher.value(x).dtype is matcher.value(operand).dtype is DType.FLOAT32
            if are_float32 and matcher.is_number(number) and (scaling.half or not half):
                scalings.append((number, _SCALINGS[op]))
                return x
    return operand


class _Trail:
    """Walks back through views, and collects what only shapes can confirm."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self.views: list[Argument] = []  # a result, and the view of it that the next node reads
        self.reductions: list[Argument] = []  # a tensor, and a dimension that must be its last

    def back(self, argument: object) -> tuple[str, tuple[Any, ...]] | None:
        if not isinstance(argument, Ref):
            return None
        made = self.matcher.viewed(argument)
        self.views.append((made, argument))
        return self.matcher.call(made)

    def is_same(self, one: object, other: object) -> bool:
        viewed = self.matcher.viewed
        return isinstance(one, Ref) and isinstance(other, Ref) and viewed(one) == viewed(other)


def _softmax_input(trail: _Trail, weights: Argument) -> tuple[Any, bool]:
    """The scores, if any, and whether a row that sees no key becomes zeros."""
    match trail.back(weights):
        case "aten._softmax" | "aten._safe_softmax" as op, (scores, dim, False | None):
            trail.reductions.append((scores, dim))
            return scores, op == "aten._safe_softmax"
        case "aten.where.self", (condition, zeros, plain):
            match trail.back(zeros), trail.back(plain):
                case ("aten.full_like", (like, 0, None, *_)), ("aten._softmax", (scores, dim, _)):
                    trail.reductions.append((scores, dim))
                    if trail.is_same(like, plain) and _sees_no_key(trail, condition, scores):
                        return scores, True
    return None, False


def _sees_no_key(trail: _Trail, condition: Argument, scores: Argument) -> bool:
    """not any(not (scores == -inf), -1, keepdim=True), as PyTorch's decomposition has it."""
    for expected in ("aten.logical_not", "aten.any.dim", "aten.logical_not", "aten.eq.Scalar"):
        op, arguments = trail.back(condition) or ("", ())
        match op, arguments:
            case "aten.any.dim", (condition, dim, True) if op == expected:
                trail.reductions.append((condition, dim))
            case "aten.logical_not", (condition,) if op == expected:
                pass
            case "aten.eq.Scalar", (condition, number) if op == expected and number == -math.inf:
                trail.back(condition)
            case _:
                return False
    return trail.is_same(condition, scores)
