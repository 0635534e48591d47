"""Exports a model that writes tokens, by the exporter for its kind."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vkdelegate.api import media
from vkdelegate.api.comparison import difference
from vkdelegate.api.conversations import conversations_of
from vkdelegate.api.encoding import TOKENS
from vkdelegate.api.generation import generate
from vkdelegate.api.model import Model
from vkdelegate.api.seq2seq_facts import facts_of
from vkdelegate.huggingface.causal import export_causal_lm
from vkdelegate.huggingface.hub import samples
from vkdelegate.huggingface.hub.prompting import describe_prompts
from vkdelegate.huggingface.seq2seq.export import export_seq2seq_lm
from vkdelegate.huggingface.seq2seq.sources import source_of

_USUAL_CONTEXT = 2048
_PROMPT_TOKENS, _CHECKED_TOKENS = 8, 4


class Generative:
    def __init__(self, model: Any, processor: Any, context: int | None) -> None:
        self._model, self._processor, self._context = model, processor, context
        self._has_encoder = model.config.is_encoder_decoder
        self._reads_tokens = model.main_input_name == TOKENS

    def describe(self, files: Mapping[str, bytes]) -> dict[str, Any]:
        return describe_prompts(self._processor, files, self._has_encoder)

    def write(self, path: Path, **options: Any) -> None:
        context = self._context
        if self._has_encoder:
            options["source_context"] = context if self._reads_tokens else None
            export_seq2seq_lm(self._model, path, context=context, **options)
            return
        if context is None:
            context = min(samples.longest_text(self._model) or _USUAL_CONTEXT, _USUAL_CONTEXT)
        export_causal_lm(self._model, path, context=context, inputs=self._picture(), **options)

    def measure(self, loaded: Model) -> float:
        """Compares the logits after a prompt, and after each of a few steps."""
        context = conversations_of(loaded).context
        if facts := facts_of(loaded):
            ours, theirs = self._sources(loaded)
            return self._compare(loaded, [facts.start], ours, theirs, "decoder_input_ids")
        errors = [self._compare(loaded, self._tokens(min(_PROMPT_TOKENS, context - 1)), {}, {})]
        inputs = self._picture() if media.FILE in loaded.files else None
        if inputs and len(prompt := inputs[TOKENS][0].tolist()) < context:
            errors.append(self._compare(loaded, prompt, inputs, inputs))
        return max(errors)

    def _compare(
        self, loaded: Model, prompt: list[int], ours: Any, theirs: Any, name: str = TOKENS
    ) -> float:
        shared = conversations_of(loaded)
        steps = min(_CHECKED_TOKENS, shared.context - len(prompt))
        if theirs and name == TOKENS:  # a picture's masks are as long as the prompt
            steps = 1
        tokens, rows = list(prompt), []
        for token in generate(loaded, prompt, steps, inputs=ours or None):
            rows.append(shared.latest_logits())
            tokens.append(token)
        output = self._model(**{**theirs, name: torch.tensor([tokens[:-1]])}, use_cache=False)
        found, expected = np.stack(rows), output.logits[0, -steps:].numpy()
        # The file has already barred or forced the tokens that the generation_config says.
        is_free = np.isfinite(found) if self._has_encoder else np.ones_like(found, bool)
        is_free &= is_free.sum(1, keepdims=True) > 1
        return difference(found[is_free], expected[is_free])

    def _tokens(self, count: int) -> list[int]:
        return samples.example_tokens(self._model, samples.tokenizer_of(self._processor), count)

    def _picture(self) -> dict[str, Any] | None:
        """What a decoder's processor makes of one, with its place in a text."""
        processor = self._processor
        if not hasattr(processor, "image_processor") or not hasattr(processor, "image_token"):
            return None
        text, image = f"{processor.image_token}It is", samples.picture(448, 448)
        return dict(processor(text=[text], images=[[image]], return_tensors="pt"))

    def _sources(self, loaded: Model) -> tuple[Any, Any]:
        """For the file's encoder and for the model's. A file may hold the front end for sound."""
        extractor = getattr(self._processor, "feature_extractor", None)
        if "input_features" in loaded.methods and extractor is not None:
            sound = samples.sound(extractor.n_samples // 2)
            features = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt")
            return {"waveform": sound}, {"input_features": features["input_features"]}
        inputs = source_of(self._model, self._context if self._reads_tokens else None).example
        if self._reads_tokens:
            inputs = {TOKENS: torch.tensor([self._tokens(inputs[TOKENS].shape[1])])}
        return inputs, inputs
