"""The recurrences of language models."""

from __future__ import annotations

import numpy as np

from vkdelegate.check.sketch import Array, Sketch
from vkdelegate.check.table import case
from vkdelegate.format.dtypes import DType

_TOKENS, _HEADS, _ROWS = 9, 3, 11


def recur(s: Sketch, width: int, step: Array, rate: Array | None, strength: Array | None) -> None:
    query, key = s.floats(2, 1, _TOKENS, _HEADS, width, scale=width**-0.5)
    value, state = s.floats(1, _TOKENS, _HEADS, _ROWS), s.floats(1, _HEADS, _ROWS, width)
    operands = query, key, value, step, rate, strength, state, np.array([5])
    given = [None if each is None else s.input(each) for each in operands]
    new, result = s.call_for_many("vkdelegate.recur", *given, gives=2 * [DType.FLOAT32])
    read = []
    for token in range(_TOKENS):
        decay = step[:, token, :, None] if rate is None else step[:, token, :, :, None] * rate
        state, added, written_at = state * np.exp(decay), value[:, token], key[:, token, :, None]
        if strength is not None:
            added = strength[:, token] * (added - (state * written_at).sum(3))
        state = state + added[..., None] * written_at
        read.append((state * query[:, token, :, None]).sum(3))
    s.expect(new, state)
    s.expect(result, np.stack(read, 1))


@case()
def selective_scan(s: Sketch) -> None:
    recur(s, 16, -abs(s.floats(1, _TOKENS, _HEADS, _ROWS)), abs(s.floats(_HEADS, _ROWS, 16)), None)


@case()
def delta_rule(s: Sketch) -> None:
    step, strength = abs(s.floats(2, 1, _TOKENS, _HEADS, 1, scale=0.3))
    recur(s, 126, -step, None, strength)
