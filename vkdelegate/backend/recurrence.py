"""The operators of recurrent language models. Their bodies define them, and run on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.library.custom_op("vkdelegate::recur", mutates_args=())
def recur(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: Tensor,
    rate: Tensor | None,
    strength: Tensor | None,
    state: Tensor,
    start: Tensor,
) -> tuple[Tensor, Tensor]:
    """The state after these tokens, and what each token's query reads from it.

    Each token lets the state decay, and then adds the outer product of its value and its key.

    Args:
        query, key: [batch, token, key head, width]. Neighbouring heads share a key head.
        value: [batch, token, head, row], which is also the shape of the result.
        step: [batch, token, head, 1 or width], the logarithm of the decay. With `rate`, it is
            [batch, token, head, row], and that logarithm is their product.
        rate: [head, row, width].
        strength: [batch, token, head, 1], for the delta rule: in place of the value comes this
            share of what the state, asked with the key, still lacks of it.
        state: [batch, head, row, width].
        start: [batch]. At 0 the state is forgotten first. Below, it is neither read nor changed.
    """
    groups, first = value.shape[2] // key.shape[2], start[:, None, None, None]
    query, key = (each.float().repeat_interleave(groups, 2) for each in (query, key))
    held, results = torch.where(first > 0, state.float(), 0), []
    for token in range(value.shape[1]):
        steps = step[:, token].float()
        held = held * (steps[:, :, None] if rate is None else steps[..., None] * rate).exp()
        added, written_at = value[:, token].float(), key[:, token, :, None]
        if strength is not None:
            added = strength[:, token] * (added - (held * written_at).sum(3))
        held = held + added[..., None] * written_at
        results.append((held * query[:, token, :, None]).sum(3))
    updated = torch.where(first < 0, state, held.to(state.dtype))
    return updated.contiguous(), torch.stack(results, 1).to(value.dtype).contiguous()


@recur.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    *_, state, _ = others
    return state.new_empty(state.shape), value.new_empty(value.shape)


@torch.library.custom_op("vkdelegate::resume", mutates_args=())
def resume(tokens: Tensor, start: Tensor, position: Tensor, context: int) -> Tensor:
    """`start`, if a model that has read `position` tokens can read these from there on.

    Where this raises, the GPU runs the rest of the call with -1, which changes no state.
    """
    if (start < 0).any() or (start > context - tokens.shape[1]).any():
        raise IndexError(f"the tokens do not fit in the context of {context}")
    if ((start != 0) & (start != position)).any():
        raise IndexError(f"start must be 0 or {position.tolist()}, not {start.tolist()}")
    return start.clone()


@resume.register_fake
def _(tokens: Tensor, start: Tensor, *_: object) -> Tensor:
    return start.new_empty(start.shape)
