"""The operators of language models. Their bodies define them, and run on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.library.custom_op("vkdelegate::attend", mutates_args=())
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    start: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The cache with these tokens stored from `start` on, and their causal attention to it.

    Operands are [batch, head, position, width], and the result is [batch, position, head, width].

    Args:
        cache: [slot, key head, 2, capacity, width]. Narrower keys or values fill the first columns.
        start: One position for each row of the batch, or one for all.
        window: The most tokens that a query sees.
        softcap: Scaled scores become `softcap * tanh(score / softcap)`.
        sinks: [head]. The score of one more key, which every query sees and whose value is zero.
        bias: [head, distance]. Added to the capped scores, by how far the key lies before the
            query. The last column serves all greater distances.
        slots: The slot of each row, in rising order. Without them it is the row's own number.
    """
    cache = cache.clone(memory_format=torch.contiguous_format)
    places, results = _places(cache, start, slots, len(query)), []
    if slots is not None and not (slots.diff() > 0).all():
        raise IndexError(f"the slots must rise, and are {slots.tolist()}")
    for row, (slot, first) in enumerate(places):
        end = first + query.shape[2]
        if first < 0 or end > cache.shape[3]:
            raise IndexError(f"tokens {first} to {end} do not fit in a cache of {cache.shape[3]}")
        cache[slot, :, :, first:end] = 0
        keys, values = (cache[slot, :, at, :end, : x.shape[3]] for at, x in enumerate((key, value)))
        keys[:, first:], values[:, first:] = key[row], value[row]
        scores = _scores(query[row], keys, scale, softcap)
        age = torch.arange(first, end)[:, None] - torch.arange(end)
        if bias is not None:
            scores += bias[:, age.clamp(0, bias.shape[1] - 1)]
        scores.masked_fill_((age < 0) | (age >= (window or end)), -torch.inf)
        results.append(_weighted(scores, values, sinks))
    return cache, torch.stack(results).to(query.dtype)


@attend.register_fake
def _(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    shape = *query.transpose(1, 2).shape[:3], value.shape[3]
    return cache.new_empty(cache.shape), query.new_empty(shape)


@torch.library.custom_op("vkdelegate::cross_attend", mutates_args=())
def cross_attend(
    query: Tensor,
    cache: Tensor,
    length: Tensor,
    scale: float,
    softcap: float | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """Attention of every query to the first `length` tokens of a cache that is already filled.

    Shapes and the other arguments are as for `attend`, but rows may share a slot.
    """
    results = []
    for row, (slot, end) in enumerate(_places(cache, length, slots, len(query))):
        if not 0 < end <= cache.shape[3]:
            raise IndexError(f"a cache of {cache.shape[3]} cannot hold {end} tokens")
        keys, values = cache[slot, :, :, :end, : query.shape[3]].unbind(1)
        results.append(_weighted(_scores(query[row], keys, scale, softcap), values, None))
    return torch.stack(results).to(query.dtype)


@cross_attend.register_fake
def _(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.transpose(1, 2).shape)


def _places(
    cache: Tensor, positions: Tensor, slots: Tensor | None, rows: int
) -> list[tuple[int, int]]:
    """Each row's slot and position."""
    numbers = range(rows) if slots is None else slots.tolist()
    if not all(0 <= slot < len(cache) for slot in numbers):
        raise IndexError(f"the cache has {len(cache)} slots, and was asked for {list(numbers)}")
    return list(zip(numbers, positions.flatten().expand(rows).tolist(), strict=True))


def _scores(query: Tensor, keys: Tensor, scale: float, softcap: float | None) -> Tensor:
    keys = keys.float().repeat_interleave(len(query) // len(keys), 0)
    scores = query.float() @ keys.mT * scale
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)


def _weighted(scores: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
    """From scores [head, query, key] to results [query, head, width]."""
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:2], 1)], 2)
    weights = scores.softmax(2)[..., : values.shape[1]]
    values = values.float().repeat_interleave(len(scores) // len(values), 0)
    return (weights @ values).transpose(0, 1)


@torch.library.custom_op("vkdelegate::linear_by_expert", mutates_args=())
def linear_by_expert(x: Tensor, weight: Tensor, experts: Tensor, count: int) -> Tensor:
    """Each token through the linear layers of the experts that it chose.

    `experts` is [token, slot], `x` is [token, slot or 1, K], and `weight` holds the N by K matrices
    of `count` experts one below the other. The result is [token, slot, N], and zeros for a choice
    that names no expert.
    """
    x = x.expand(*experts.shape, -1)
    result = x.new_zeros(*experts.shape, len(weight) // count)
    for expert, matrix in enumerate(weight.chunk(count)):
        is_chosen = experts == expert
        result[is_chosen] = x[is_chosen] @ matrix.T
    return result


@linear_by_expert.register_fake
def _(x: Tensor, weight: Tensor, experts: Tensor, count: int) -> Tensor:
    return x.new_empty(*experts.shape, weight.shape[0] // count)
