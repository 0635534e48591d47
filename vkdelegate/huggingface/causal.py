"""Exports a causal language model of transformers, with its cache as state on the GPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from vkdelegate.backend import operators
from vkdelegate.errors import ExportError
from vkdelegate.huggingface.modules import copy_sharing_tensors
from vkdelegate.pytorch.export import check_path, export, trace

_IMPLEMENTATION = "vkdelegate"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_UNSUPPORTED_ARGUMENTS = ("softcap", "s_aux", "position_bias", "head_mask")
_SEARCH_WIDTH = 1024  # the logits that one workgroup searches for the best
_PROBE_TOKENS = 4

_Attention = Callable[[Tensor, Tensor, Tensor, float, "int | None"], Tensor]
_current_attention: ContextVar[_Attention] = ContextVar("attention")


def export_causal_lm(
    model: torch.nn.Module,
    path: str | os.PathLike[str] | None = None,
    *,
    context: int = 1024,
    precision: str = "fp32",
    **options: Any,
) -> bytes | None:
    """Exports a causal language model of transformers for `vkdelegate.generate`.

    The program has two methods. `forward(tokens, start)` reads int64 tokens of shape [1, n], which
    follow the `start[0]` tokens that it has read before, and returns the likeliest next one.
    `logits()` returns the scores from which that one was picked.

    Args:
        context: The most tokens that the cache holds: the prompt and the answer together.
        path, precision, options: As for `vkdelegate.export`.
    """
    check_path(path, options.get("external_weights", False))
    _check_config(model, context)
    with torch.no_grad():
        decoder = Decoder(model, context, torch.float16 if precision == "fp16" else None)
        example = (torch.zeros(1, 2, dtype=torch.int64), torch.zeros(1, dtype=torch.int64))
        length = torch.export.Dim("tokens", min=1, max=context)
        methods = {
            "forward": trace(decoder, example, None, ({1: length}, None), strict=False),
            "logits": trace(_Logits(decoder.logits), (), None, None, strict=False),
        }
    return export(methods, path=path, precision=precision, **options)


class Decoder(torch.nn.Module):
    """The model with a cache of ours in each attention layer, and without its own."""

    model: Any
    logits: Tensor

    def __init__(self, model: Any, context: int, cache_dtype: torch.dtype | None = None) -> None:
        from transformers import AttentionInterface

        super().__init__()
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        model = self.model = copy_sharing_tensors(model).eval()
        tokens = torch.arange(1, _PROBE_TOKENS + 1)[None]
        expected = model(input_ids=tokens, use_cache=False).logits[0, -1].float()
        model.config._attn_implementation = _IMPLEMENTATION
        self.register_buffer("logits", torch.zeros_like(expected))
        caches = self._probe(tokens, expected, context)
        for layer, cache in enumerate(caches):
            shape = (*cache.shape[:3], context, cache.shape[4])
            self.register_buffer(f"cache{layer}", cache.new_zeros(shape, dtype=cache_dtype))
        self._layers = len(caches)

    def forward(self, tokens: Tensor, start: Tensor) -> Tensor:
        caches = (self.get_buffer(f"cache{layer}") for layer in range(self._layers))

        def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
            cache = next(caches)
            updated, result = operators.attend(q, k, v, cache, start, scale, window)
            cache.copy_(updated)
            return result  # type: ignore[no-any-return]

        logits = self._last_logits(tokens, start, attention)
        self.logits.copy_(logits)
        return _best(logits)

    def _last_logits(self, tokens: Tensor, start: Tensor, attention: _Attention) -> Tensor:
        positions = (start + torch.arange(tokens.shape[1]))[None]
        previous = _current_attention.set(attention)
        try:
            output = self.model(
                input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=1
            )
        finally:
            _current_attention.reset(previous)
        return output.logits[0, -1].float()  # type: ignore[no-any-return]

    def _probe(self, tokens: Tensor, expected: Tensor, context: int) -> list[Tensor]:
        """Each layer's cache after a trial, which shows whether the model remembers only there."""
        caches: dict[int, Tensor] = {}
        windows: list[int | None] = []

        def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
            empty = k.new_zeros(*k.shape[:2], 2, _PROBE_TOKENS, k.shape[3])
            layer = len(windows)
            windows.append(window)
            cache = caches.get(layer, empty)
            caches[layer], result = operators.attend(q, k, v, cache, start, scale, window)
            return result  # type: ignore[no-any-return]

        for first, part in ((0, tokens[:, :-1]), (_PROBE_TOKENS - 1, tokens[:, -1:])):
            start = torch.tensor([first])
            windows.clear()
            found = self._last_logits(part, start, attention)
        tolerance = 1e-3 if self.model.dtype == torch.float32 else 1e-1
        if not caches or not (found - expected).norm() <= tolerance * expected.norm():
            raise _unsupported("it does not pass all that it remembers through AttentionInterface")
        config = self.model.config
        slides = "sliding_attention" in (
            getattr(config, "layer_types", None) or ["sliding_attention"]
        )
        if (
            slides
            and (getattr(config, "sliding_window", 0) or context) < context
            and not any(windows)
        ):
            raise _unsupported("its sliding window is known only to its mask")
        return list(caches.values())


class _Logits(torch.nn.Module):
    logits: Tensor

    def __init__(self, logits: Tensor) -> None:
        super().__init__()
        self.register_buffer("logits", logits)

    def forward(self) -> Tensor:
        return self.logits.clone()


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """What transformers calls in each attention layer."""
    for name in _UNSUPPORTED_ARGUMENTS:
        if others.get(name) is not None:
            raise _unsupported(f"its attention uses {name}")
    if attention_mask is not None or key.shape != value.shape:
        raise _unsupported("its attention has a mask of its own, or values unlike its keys")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return _current_attention.get()(query, key, value, scale, sliding_window), None


def _best(logits: Tensor) -> Tensor:
    """The first maximum's index, in two stages so that many workgroups share the search."""
    padded = torch.nn.functional.pad(logits, (0, -len(logits) % _SEARCH_WIDTH), value=-torch.inf)
    peaks, columns = padded.view(-1, _SEARCH_WIDTH).max(1)
    row = peaks.argmax(0, keepdim=True)
    return row * _SEARCH_WIDTH + columns[row]


def _check_config(model: Any, context: int) -> None:
    config = getattr(model, "config", None)
    has_head = getattr(model, "get_output_embeddings", lambda: None)() is not None
    if not isinstance(model, torch.nn.Module) or config is None or not has_head:
        raise ExportError("export_causal_lm takes a model from transformers' AutoModelForCausalLM.")
    if config.is_encoder_decoder:
        raise _unsupported("it has an encoder")
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise _unsupported(f"it has layers of the types {sorted(others)}")
    longest = getattr(config, "max_position_embeddings", None) or context
    if type(context) is not int or not 2 <= context <= longest:
        raise ExportError(f"context must be an integer from 2 to {longest}, not {context!r}.")


def _unsupported(reason: str) -> ExportError:
    return ExportError(
        f"export_causal_lm cannot give this model a cache: {reason}. "
        "Use vkdelegate.export, with use_cache=False."
    )
