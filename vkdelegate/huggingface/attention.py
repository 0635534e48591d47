"""Runs a model of transformers with a function of ours in the place of each layer's attention."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vkdelegate.errors import ExportError

_PLAIN, _WITH_MASKS = "vkdelegate", "vkdelegate_with_masks"
_UNSUPPORTED_ARGUMENTS = ("softcap", "s_aux", "position_bias", "head_mask")

MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of batch, head, query and key


class Layer(NamedTuple):
    """What an attention layer is asked to do. Tensors are [batch, head, position, width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    rule: MaskRule | None  # which keys each query sees, if masks were asked for and it has one


Attention = Callable[[Layer], Tensor]  # gives [batch, position, head, width]

_attention: ContextVar[Attention] = ContextVar("attention")


def last_logits(
    model: Any, tokens: Tensor, positions: Tensor, attention: Attention, *, masks: bool = False
) -> Tensor:
    """The model keeps no cache, and makes no masks unless they are asked for."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_PLAIN, _attend)
    AttentionInterface.register(_WITH_MASKS, _attend)
    AttentionMaskInterface.register(_WITH_MASKS, _mask)
    model.config._attn_implementation = _WITH_MASKS if masks else _PLAIN
    # Without it, transformers adds a rule for several sequences that are packed into one.
    unpadded = {"attention_mask": torch.ones_like(tokens)} if masks else {}
    previous = _attention.set(attention)
    try:
        output = model(
            input_ids=tokens,
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=1,
            **unpadded,
        )
    finally:
        _attention.reset(previous)
    return output.logits[0, -1].float()  # type: ignore[no-any-return]


def unsupported(reason: str) -> ExportError:
    return ExportError(
        f"export_causal_lm cannot give this model a cache: {reason}. "
        "Use vkdelegate.export, with use_cache=False."
    )


def _mask(*, mask_function: MaskRule, **sizes: Any) -> Tensor:
    """The usual mask, which also carries the rule that it was made by."""
    from transformers.masking_utils import eager_mask

    mask = eager_mask(mask_function=mask_function, **sizes | {"allow_is_bidirectional_skip": False})
    mask.rule = mask_function
    return mask  # type: ignore[no-any-return]


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """What transformers calls in each attention layer."""
    for name in _UNSUPPORTED_ARGUMENTS:
        if others.get(name) is not None:
            raise unsupported(f"its attention uses {name}")
    rule = getattr(attention_mask, "rule", None)
    if (attention_mask is not None and rule is None) or key.shape != value.shape:
        raise unsupported("its attention has a mask of its own, or values unlike its keys")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return _attention.get()(Layer(query, key, value, scale, rule)), None
