"""Runs a model of transformers with a function of ours in the place of each layer's attention."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vkdelegate.errors import ExportError
from vkdelegate.ir.tensor import round_up

_PLAIN, _WITH_MASKS = "vkdelegate", "vkdelegate_with_masks"
_UNSUPPORTED_ARGUMENTS = ("head_mask", "indices", "block_indices")

MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of batch, head, query and key


class Layer(NamedTuple):
    """What an attention layer is asked to do. Tensors are [batch, head, position, width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    rule: MaskRule | None  # which keys each query sees, if masks were asked for and it has one
    module: torch.nn.Module
    softcap: float | None
    sinks: Tensor | None  # a score for each head
    bias: Tensor | None  # added to the scores

    def zeros(self) -> Tensor:
        """Shaped like its result."""
        return self.query.new_zeros(*self.query.transpose(1, 2).shape[:3], self.value.shape[3])

    def empty_cache(self, capacity: int, dtype: torch.dtype | None = None) -> Tensor:
        width = round_up(max(self.key.shape[3], self.value.shape[3]), 4)
        return self.key.new_zeros((*self.key.shape[:2], 2, capacity, width), dtype=dtype)


Attention = Callable[[Layer], Tensor]  # gives [batch, position, head, width]

_attention: ContextVar[Attention] = ContextVar("attention")


@contextmanager
def attending(model: Any, attention: Attention, masks: bool = False) -> Iterator[None]:
    """Meanwhile the model's layers call `attention`. It makes masks only if they are asked for."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

    AttentionInterface.register(_PLAIN, attend_in_layer)
    AttentionInterface.register(_WITH_MASKS, attend_in_layer)
    AttentionMaskInterface.register(_WITH_MASKS, _mask)
    found = (getattr(module, "config", None) for module in model.modules())
    configs = {id(each): each for each in found if isinstance(each, PreTrainedConfig)}.values()
    # Setting one sets those within it too, which come later.
    own = [config._attn_implementation for config in configs]
    previous = _attention.set(attention)
    try:
        for config in configs:
            config._attn_implementation = _WITH_MASKS if masks else _PLAIN
        yield
    finally:
        _attention.reset(previous)
        for config, implementation in zip(configs, own, strict=True):
            config._attn_implementation = implementation


def unsupported(reason: str) -> ExportError:
    return ExportError(
        f"This model cannot be given a cache: {reason}. "
        "Use vkdelegate.export, with use_cache=False."
    )


def _mask(*, mask_function: MaskRule, **sizes: Any) -> Tensor:
    """The usual mask, which also carries the rule that it was made by."""
    from transformers.masking_utils import eager_mask

    mask = eager_mask(mask_function=mask_function, **sizes | {"allow_is_bidirectional_skip": False})
    mask.rule = mask_function
    return mask  # type: ignore[no-any-return]


def attend_in_layer(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """What transformers calls in each attention layer."""
    for name in _UNSUPPORTED_ARGUMENTS:
        if others.get(name) is not None:
            raise unsupported(f"its attention uses {name}")
    rule = getattr(attention_mask, "rule", None)
    if attention_mask is not None and rule is None:
        raise unsupported("its attention has a mask of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = others.get("s_aux", others.get("sinks"))
    layer = Layer(query, key, value, scale, rule, module, softcap, sinks, position_bias)
    return _attention.get()(layer), None
