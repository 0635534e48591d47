"""Makes the decoder of an encoder-decoder model callable at any position, without its own cache."""

from __future__ import annotations

import inspect
import re
from contextlib import suppress
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from vkdelegate.huggingface.attention import Attention, attend_in_layer, attending

_POSITION_MODULE = re.compile("embed_positions|position_embeddings|wpe")
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")

_step: ContextVar[tuple[Tensor, Tensor]] = ContextVar("step")  # tokens, and their positions


class AdaptedModel:
    """It changes `model`, but none of its tensors. `encoded` is an example from its encoder."""

    def __init__(self, model: Any, encoded: Any, context: int) -> None:
        self.model, self._outputs_class, self._takes_positions = model, type(encoded), False
        decoder = model.get_decoder()
        for module in decoder.modules():
            if _has_own_attention(module):
                module.forward = MethodType(_attention_by_interface, module)
        self._takes_positions = "decoder_position_ids" in _parameters(model) or (
            not self._tabulate_positions(decoder, encoded[0][:, :1], context)
            and "position_ids" in _parameters(decoder)
        )

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        states: Tensor,
        attention: Attention,
        masks: bool = False,
    ) -> Tensor:
        """The logits after `tokens` [1, n], at `positions` [n], given the encoder's `states`."""
        others = {"decoder_position_ids": positions[None]} if self._takes_positions else {}
        if masks:  # else transformers adds a rule for several sequences that are packed into one
            others["decoder_attention_mask"] = torch.ones_like(tokens)
        previous = _step.set((tokens, positions))
        try:
            with attending(self.model, attention, masks), self._last_row_only():
                output = self.model(
                    decoder_input_ids=tokens,
                    encoder_outputs=self._outputs_class(last_hidden_state=states),
                    use_cache=False,
                    **others,
                )
        finally:
            _step.reset(previous)
        return output.logits[0, -1].float()  # type: ignore[no-any-return]

    def _last_row_only(self) -> Any:
        head = self.model.get_output_embeddings()
        return head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])

    def _tabulate_positions(self, decoder: Any, states: Tensor, context: int) -> bool:
        """Most decoders count positions from the length of their own cache, each in its own way.
        So the module that embeds them is run once on a whole context, and replaced by the result.
        """
        names = [name for name, _ in decoder.named_modules()]
        name = next((n for n in names if _POSITION_MODULE.fullmatch(n.rpartition(".")[2])), None)
        if name is None:
            return False
        module = decoder.get_submodule(name)

        def embedded(token: int) -> Tensor:
            found: list[Tensor] = []

            def keep(_: Any, inputs: Any, output: Tensor) -> None:
                found.append(output)
                raise _Enough

            tokens = torch.full((1, context), token)
            with module.register_forward_hook(keep), suppress(_Enough):
                self(tokens, torch.arange(context), states, lambda layer: layer.zeros())
            return found[0].detach().clone()

        pad = getattr(module, "padding_idx", None)
        usual = embedded(0 if pad else 1)
        padding = None if pad is None else embedded(pad)
        is_alike = padding is None or torch.equal(usual, padding)
        decoder.set_submodule(name, _Positions(usual, None if is_alike else (pad, padding)))
        return True


class _Enough(Exception):
    """Ends a run of the model that has shown what was wanted of it."""


class _Positions(torch.nn.Module):
    """`padding` has a token and its embeddings, where it has its own, as in fairseq's models."""

    table: Tensor
    padding_row: Tensor

    def __init__(self, table: Tensor, padding: tuple[Any, Any] | None) -> None:
        super().__init__()
        self._leading, self._pad = table.shape[:-2], padding and padding[0]
        self.register_buffer("table", table.flatten(0, -2))
        if padding:
            self.register_buffer("padding_row", padding[1].flatten(0, -2)[-1].clone())

    def forward(self, *_: Any, **__: Any) -> Tensor:
        tokens, positions = _step.get()
        rows = self.table[positions]
        if self._pad is not None:
            rows = torch.where(tokens[0, :, None] == self._pad, self.padding_row, rows)
        return rows.view(*self._leading, *rows.shape)


def _parameters(module: torch.nn.Module) -> Any:
    return inspect.signature(module.forward).parameters


def _has_own_attention(module: torch.nn.Module) -> bool:
    """Whether it is a copy of BART's from before AttentionInterface, as TrOCR's is."""
    return (
        all(hasattr(module, name) for name in (*_PROJECTIONS, "head_dim", "scaling"))
        and not hasattr(module, "is_causal")
        and "key_value_states" in _parameters(module)
    )


def _attention_by_interface(
    self: Any,
    hidden_states: Tensor,
    key_value_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    seen = hidden_states if key_value_states is None else key_value_states
    projected = self.q_proj(hidden_states), self.k_proj(seen), self.v_proj(seen)
    query, key, value = (x.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for x in projected)
    result = attend_in_layer(self, query, key, value, attention_mask, self.scaling)[0]
    return self.out_proj(result.flatten(2)), None
