"""An encoder-decoder model as methods that share its two caches."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from itertools import count
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vkdelegate.api.encoding import MASK
from vkdelegate.backend import operators
from vkdelegate.huggingface.attention import Layer
from vkdelegate.huggingface.decoder import best
from vkdelegate.huggingface.seq2seq.adapting import AdaptedModel
from vkdelegate.huggingface.seq2seq.token_rules import TokenRules


class Call(NamedTuple):
    """One call of the decoder to attention."""

    example: Layer
    is_cross: bool
    window: int | None = None
    bias: Tensor | None = None  # [head, distance]


@dataclass(frozen=True)
class Layout:
    calls: list[Call]  # in the order in which they run
    state_width: int
    most_states: int  # that the encoder gives
    logits: Tensor  # an example


class Seq2Seq(torch.nn.Module):
    logits: Tensor
    source_length: Tensor  # how much of the encoder's cache is filled

    def __init__(
        self,
        adapted: AdaptedModel,
        layout: Layout,
        context: int,
        rules: TokenRules | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.model, self.rules = adapted.model, rules
        self._decode, self._state_width = adapted, layout.state_width
        self._calls = [(call.is_cross, call.window) for call in layout.calls]
        self.register_buffer("logits", torch.zeros_like(layout.logits))
        self.register_buffer("source_length", torch.zeros(1, dtype=torch.int64))
        for number, call in enumerate(layout.calls):
            capacity = layout.most_states if call.is_cross else context
            self.register_buffer(f"cache{number}", call.example.empty_cache(capacity, cache_dtype))
            if call.bias is not None:
                self.register_buffer(f"bias{number}", call.bias)

    def with_forward(self, name: str) -> Seq2Seq:
        """The same module with another method as its `forward`, which is all that torch traces."""
        module = copy.copy(self)
        module.forward = MethodType(getattr(Seq2Seq, name), module)  # type: ignore[method-assign]
        return module

    def forward(self, tokens: Tensor, start: Tensor) -> Tensor:
        calls = enumerate(self._calls)

        def attention(layer: Layer) -> Any:
            number, (is_cross, window) = next(calls)
            cache, bias = self.get_buffer(f"cache{number}"), getattr(self, f"bias{number}", None)
            if is_cross:
                return operators.cross_attend(
                    layer.query, cache, self.source_length, layer.scale, layer.softcap
                )
            updated, result = operators.attend(
                *layer[:3], cache, start, layer.scale, window, layer.softcap, layer.sinks, bias
            )
            cache.copy_(updated)
            return result

        # Nothing reads the keys and values that the model makes of these states.
        states = torch.zeros(1, 1, self._state_width, dtype=self.model.dtype)
        positions = start + torch.arange(tokens.shape[1])
        logits = self._decode(tokens, positions, states, attention)
        if self.rules is not None:
            logits = self.rules(logits, tokens[0], positions)
        self.logits.copy_(logits)
        return best(logits)

    def encode(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.store(self.model.get_encoder()(**inputs)[0], inputs.get(MASK))

    # A program's inputs are named after the parameters that were traced.

    def encode_input_ids(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.encode({"input_ids": input_ids, MASK: attention_mask})

    def encode_input_values(self, input_values: Tensor) -> Tensor:
        return self.encode({"input_values": input_values})

    def encode_input_features(self, input_features: Tensor) -> Tensor:
        return self.encode({"input_features": input_features})

    def encode_pixel_values(self, pixel_values: Tensor) -> Tensor:
        return self.encode({"pixel_values": pixel_values})

    def store(self, states: Tensor, mask: Tensor | None) -> Tensor:
        """Fills the caches of cross-attention from the encoder's states, and gives their count."""
        if mask is None:
            length = torch.full((1,), states.shape[1])
        else:  # the decoder attends to the first `length`, and their order is nothing to it
            length, states = mask.sum(1), states[:, mask[0].argsort(descending=True, stable=True)]
        numbers = count()

        def attention(layer: Layer) -> Tensor:
            if self._calls[number := next(numbers)][0]:
                cache = self.get_buffer(f"cache{number}")
                both = torch.stack([layer.key, layer.value], 2)
                if spare := cache.shape[4] - both.shape[4]:
                    both = torch.nn.functional.pad(both, (0, spare))
                cache.index_copy_(3, torch.arange(both.shape[3]), both.to(cache.dtype))
            return layer.zeros()

        # Only the keys and values are kept of this run.
        zero = torch.zeros(1, dtype=torch.int64)
        self._decode(zero[None], zero, states, attention)
        self.source_length.copy_(length)
        return length

    def expect(self, span: Tensor) -> Tensor:
        assert self.rules is not None
        self.rules.span.copy_(span)
        return span[1:] - span[:1]
