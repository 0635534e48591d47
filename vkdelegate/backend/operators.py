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
) -> tuple[Tensor, Tensor]:
    """The cache with these tokens stored from `start` on, and their causal attention to it.

    Operands are [batch, head, position, width], and the cache is [batch, key head, 2, capacity,
    width]. The result is [batch, position, head, width]. A query sees at most `window` tokens.
    """
    first = int(start)
    end = first + query.shape[2]
    if first < 0 or end > cache.shape[3]:
        raise IndexError(f"tokens {first} to {end} do not fit in a cache of {cache.shape[3]}")
    cache = cache.clone(memory_format=torch.contiguous_format)
    cache[:, :, :, first:end] = torch.stack([key, value], 2)
    keys, values = cache[:, :, :, :end].to(query.dtype).unbind(2)
    age = torch.arange(first, end)[:, None] - torch.arange(end)
    visible = (age >= 0) & (age < (window or end))
    result = torch.nn.functional.scaled_dot_product_attention(
        query, keys, values, visible, scale=scale, enable_gqa=True
    )
    return cache, result.transpose(1, 2).contiguous()


@attend.register_fake
def _(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return cache.new_empty(cache.shape), query.new_empty(query.transpose(1, 2).shape)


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
