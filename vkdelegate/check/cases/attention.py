"""Attention, with masks and with a cache."""

from __future__ import annotations

import numpy as np

from vkdelegate.check import answers
from vkdelegate.check.cases.products import standardized_linear
from vkdelegate.check.sketch import Array, Sketch
from vkdelegate.check.table import case
from vkdelegate.format.dtypes import DType

_WIDTH = 64


def attend(
    s: Sketch, queries: int, keys: int, mask: Array | None = None, causal: bool = False
) -> None:
    query, (key, value) = s.floats(1, 2, queries, _WIDTH), s.floats(2, 1, 1, keys, _WIDTH)
    query[:, :, ::9] *= 2  # so that the highest score rises along the way
    bias = answers.hiding(np.tri(queries, keys, dtype=bool) | (not causal))
    if mask is not None:
        bias = answers.hiding(mask) if mask.dtype == bool else mask
    operands = *map(s.input, (query, key, value)), None if mask is None else s.input(mask)
    result = s.call("aten.scaled_dot_product_attention", *operands, 0.0, causal, None, True)
    s.expect(result, answers.attention(query, key, value, bias))


@case(tiled=True)
@case(tiled=True, half=True)
def plain_attention(s: Sketch) -> None:
    attend(s, 137, 150)


@case()
@case(half=True, tuning={"keys_for_two_loops": 64})
def causal_attention(s: Sketch) -> None:
    attend(s, 150, 150, causal=True)


@case(half=True, features={"fragment_conversions": False})
def attention_without_conversions(s: Sketch) -> None:
    attend(s, 70, 70, causal=True)


@case()
@case(half=True)
def masked_attention(s: Sketch) -> None:
    mask = s.integers(0, 2, 37, 150, dtype=bool)
    mask[5], mask[6, :140] = False, False  # a query that sees nothing, and one that starts late
    attend(s, 37, 150, mask)


@case()
def attention_with_a_bias(s: Sketch) -> None:
    bias = s.floats(37, 150)
    bias[:, 100:], bias[::2, :40] = np.finfo(np.float32).min, -np.inf
    attend(s, 37, 150, bias)


def attend_to_cache(s: Sketch, queries: int, past: int, capacity: int) -> None:
    query, (key, value) = s.floats(1, 2, queries, _WIDTH), s.floats(2, 1, 1, queries, _WIDTH)
    cache, end = s.floats(1, 1, 2, capacity, _WIDTH), past + queries
    stored = DType.FLOAT16 if s.half else DType.FLOAT32
    operands = map(s.input, (query, key, value, cache.astype(stored.numpy), np.array([past])))
    new, result = s.call_for_many(
        "vkdelegate.attend", *operands, _WIDTH**-0.5, None, gives=[stored, DType.FLOAT32]
    )
    cache[:, :, 0, past:end], cache[:, :, 1, past:end] = key, value
    bias = answers.hiding(np.tri(queries, capacity, past, dtype=bool))
    s.expect(new, cache, tolerance=0)
    s.expect(result, answers.attention(query, cache[:, :, 0], cache[:, :, 1], bias).swapaxes(1, 2))


def attend_to_slots(s: Sketch, queries: int) -> None:
    """Two rows at their own positions, with capped scores, sinks and a bias by distance."""
    query, (key, value) = s.floats(2, 2, queries, _WIDTH), s.floats(2, 2, 1, queries, _WIDTH)
    cache, sinks, bias = s.floats(3, 1, 2, 120, _WIDTH), s.floats(2) + 3, s.floats(2, 9)
    starts, slots, scale, cap = np.array([70, 5]), np.array([0, 2]), _WIDTH**-0.5, 2.0
    stored = DType.FLOAT16 if s.half else DType.FLOAT32
    operands = map(s.input, (query, key, value, cache.astype(stored.numpy), starts))
    arguments = *operands, scale, None, cap, *map(s.input, (sinks, bias, slots))
    new, result = s.call_for_many("vkdelegate.attend", *arguments, gives=[stored, DType.FLOAT32])
    results = []
    for row, (start, slot) in enumerate(zip(starts, slots)):
        cache[slot, :, :, start : start + queries] = np.stack([key[row], value[row]], 1)
        keys, values = cache[slot, 0]
        age = start + np.arange(queries)[:, None] - np.arange(len(keys))
        scores = cap * np.tanh(query[row] @ keys.T * scale / cap) + bias[:, age.clip(0, 8)]
        weights = np.exp(scores) * (age >= 0)
        results.append(weights @ values / (weights.sum(2) + np.exp(sinks)[:, None])[..., None])
    s.expect(new, cache, tolerance=0)
    s.expect(result, np.stack(results).swapaxes(1, 2))


@case(tuning={"cores": 8, "cached_keys_per_split": 64})
@case(half=True)
def decoding(s: Sketch) -> None:
    attend_to_cache(s, 1, 150, 200)


@case(half=True)
def decoding_after_an_encoder(s: Sketch) -> None:
    """Where the target allows, this kernel runs the query's layer too."""
    (made, query), cache = (
        standardized_linear(s, s.floats(1, 1, 192), 2 * _WIDTH),
        s.floats(1, 2, 2, 90, _WIDTH),
    )
    heads = s.call("aten.view_copy", made, (1, 2, 1, _WIDTH))
    operands = s.input(cache), s.input(np.array([70])), _WIDTH**-0.5, None, None
    expected = answers.attention(
        query.reshape(1, 2, 1, _WIDTH), *cache[..., :70, :].transpose(2, 0, 1, 3, 4)
    )
    s.expect(s.call("vkdelegate.cross_attend", heads, *operands), expected.swapaxes(1, 2))


@case(tuning={"least_tiled_queries": 32})
@case(tuning={"least_tiled_queries": 32}, half=True)
def reading_a_prompt(s: Sketch) -> None:
    attend_to_cache(s, 37, 50, 200)


@case()
def decoding_conversations(s: Sketch) -> None:
    attend_to_slots(s, 1)


@case(tuning={"least_tiled_queries": 32}, half=True)
def reading_prompts_with_a_bias(s: Sketch) -> None:
    attend_to_slots(s, 37)
