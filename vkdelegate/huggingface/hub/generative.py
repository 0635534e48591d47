"""Exports a model that writes tokens, by the exporter for its kind."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from vkdelegate.api.comparison import difference
from vkdelegate.api.conversations import conversations_of
from vkdelegate.api.generation import generate
from vkdelegate.api.model import Model
from vkdelegate.huggingface.causal import export_causal_lm
from vkdelegate.huggingface.hub import samples

_USUAL_CONTEXT = 2048
_PROMPT_TOKENS, _CHECKED_TOKENS = 8, 4


class Generative:
    def __init__(self, model: Any, processor: Any, context: int | None) -> None:
        self._model, self._tokenizer = model, samples.tokenizer_of(processor)
        longest = samples.longest_text(model) or _USUAL_CONTEXT
        self._context = min(longest, _USUAL_CONTEXT) if context is None else context

    def describe(self) -> dict[str, Any]:
        return {"context": self._context}

    def write(self, path: Path, **options: Any) -> None:
        export_causal_lm(self._model, path, context=self._context, **options)

    def measure(self, loaded: Model) -> float:
        """Compares the logits after a prompt, and after each of a few steps."""
        count = min(_PROMPT_TOKENS, self._context - 1)
        tokens = samples.example_tokens(self._model, self._tokenizer, count)
        steps, found = min(_CHECKED_TOKENS, self._context - count), []
        for token in generate(loaded, tokens, steps):
            found.append(conversations_of(loaded).latest_logits())
            tokens.append(token)
        expected = self._model(torch.tensor([tokens[:-1]]), use_cache=False).logits[0, -steps:]
        return difference(found, expected.numpy())
