"""Recognizes attention that arrives as two products and a softmax.

The nodes are lowered as usual while their meaning is followed. The last product then becomes flash
attention, and the steps before it are dropped unless something else reads them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.tensor import Storage, Tensor
from vkdelegate.ops.attention import attention

_PRODUCTS = ("aten.matmul", "aten.bmm")
_SCALINGS = ("aten.mul.Tensor", "aten.mul.Scalar", "aten.div.Tensor", "aten.div.Scalar")


class _Stage(Enum):
    SCORES = auto()
    WEIGHTS = auto()
    SAFE_WEIGHTS = auto()
    # How PyTorch's decomposition finds the rows that see no key, and zeroes them.
    HIDDEN = auto()
    VISIBLE = auto()
    ANY_VISIBLE = auto()
    NONE_VISIBLE = auto()
    ZEROS = auto()


# (operator, its first argument's stage): the values of its next arguments, and its result's stage
_TRANSITIONS: dict[tuple[str, _Stage], tuple[tuple[object, ...], _Stage]] = {
    ("aten._softmax", _Stage.SCORES): ((-1,), _Stage.WEIGHTS),
    ("aten._safe_softmax", _Stage.SCORES): ((-1, None), _Stage.SAFE_WEIGHTS),
    ("aten.eq.Scalar", _Stage.SCORES): ((-math.inf,), _Stage.HIDDEN),
    ("aten.logical_not", _Stage.HIDDEN): ((), _Stage.VISIBLE),
    ("aten.any.dim", _Stage.VISIBLE): ((-1, True), _Stage.ANY_VISIBLE),
    ("aten.logical_not", _Stage.ANY_VISIBLE): ((), _Stage.NONE_VISIBLE),
    ("aten.full_like", _Stage.WEIGHTS): ((0, None), _Stage.ZEROS),
}


@dataclass(frozen=True)
class _Scores:
    query: Tensor
    keys: Tensor  # transposed, as the product took them
    scale: float = 1.0
    bias: Tensor | None = None  # of the scores' full shape, with their batch in any grouping


@dataclass(frozen=True)
class _Meaning:
    scores: _Scores
    stage: _Stage
    tensor: Tensor


class AttentionMatcher:
    def __init__(self) -> None:
        self._meanings: dict[Storage, _Meaning] = {}

    def replacement(self, builder: Builder, op: str, arguments: Sequence[Any]) -> Tensor | None:
        """The node's result, if it is the product that completes attention."""
        weights = self._meaning(arguments[0]) if op in _PRODUCTS else None
        if weights is None or weights.stage not in (_Stage.WEIGHTS, _Stage.SAFE_WEIGHTS):
            return None
        left, value, scores = arguments[0], arguments[1], weights.scores
        if value.rank != left.rank or value.shape[:-2] != left.shape[:-2]:
            return None
        batch = (left if scores.bias is None else scores.bias).shape[:-2]
        query, keys, value = (
            builder.reshape(each, (*batch, *each.shape[-2:]))
            for each in (scores.query, scores.keys, value)
        )
        safe = weights.stage is _Stage.SAFE_WEIGHTS
        result = attention(
            builder,
            query,
            keys.transpose(),
            value,
            scores.bias,
            0,
            False,
            scores.scale,
            False,
            safe,
        )
        return builder.reshape(result, (*left.shape[:-1], value.shape[-1]))

    def observe(self, op: str, arguments: Sequence[Any], result: Any) -> None:
        if (
            not (op in _PRODUCTS or self._meanings)
            or not isinstance(result, Tensor)
            or not arguments
        ):
            return
        found = self._follow(op, arguments, result)
        if found and result.is_contiguous:
            self._meanings[result.storage] = _Meaning(*found, result)

    def _meaning(self, argument: Any) -> _Meaning | None:
        """Views keep a tensor's meaning if they only regroup its batch."""
        meaning = self._meanings.get(argument.storage) if isinstance(argument, Tensor) else None
        if meaning is None or argument.shape[-2:] != meaning.tensor.shape[-2:]:
            return None
        return (
            meaning if argument.numel == meaning.tensor.numel and argument.is_contiguous else None
        )

    def _follow(
        self, op: str, arguments: Sequence[Any], result: Tensor
    ) -> tuple[_Scores, _Stage] | None:
        first, *rest = arguments
        if op in _PRODUCTS:
            same_batch = first.rank == rest[0].rank > 1 and first.shape[:-2] == rest[0].shape[:-2]
            return (
                (_Scores(first, rest[0]), _Stage.SCORES) if same_batch and result.is_float else None
            )
        meaning = self._meaning(first)
        if meaning is None:
            return None
        scores, stage = meaning.scores, meaning.stage
        if (op, stage) in _TRANSITIONS:
            expected, following = _TRANSITIONS[op, stage]
            if expected[:1] == (-1,) and rest[0] == first.rank - 1:
                rest[0] = -1
            return (scores, following) if tuple(rest[: len(expected)]) == expected else None
        if op == "aten.where.self" and stage is _Stage.NONE_VISIBLE:
            choices = [
                (each.scores is scores, each.stage) for each in map(self._meaning, rest) if each
            ]
            aligned = first.shape[:-1] == rest[0].shape[:-1] == rest[1].shape[:-1]
            matches = aligned and choices == [(True, _Stage.ZEROS), (True, _Stage.WEIGHTS)]
            return (scores, _Stage.SAFE_WEIGHTS) if matches else None
        if stage is not _Stage.SCORES or scores.bias is not None or result.shape != first.shape:
            return None
        if op in _SCALINGS and isinstance(rest[0], int | float) and 0 < rest[0] < math.inf:
            return replace(
                scores, scale=scores.scale * rest[0] ** (1 if "mul" in op else -1)
            ), stage
        if (
            op == "aten.add.Tensor"
            and isinstance(rest[0], Tensor)
            and rest[0].is_float
            and rest[1] == 1
        ):
            return replace(scores, bias=rest[0].expand(first.shape)), stage
        return None
