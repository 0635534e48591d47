"""From a recording of any length to Whisper's tokens, as transformers' own `generate` goes."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.api.audio import read_audio
from vkdelegate.api.conversations import Answer, Edit, conversations_of
from vkdelegate.api.encoding import FEATURES, expect, window_features
from vkdelegate.api.generation import checked_settings
from vkdelegate.api.model import Model
from vkdelegate.api.seq2seq_facts import SPAN_OF_FEATURES, Speech, facts_of
from vkdelegate.api.timestamps import Timestamps
from vkdelegate.errors import InputError, only_our_errors
from vkdelegate.format.source import PathOrBytes

Floats = NDArray[np.float32]
_MARGIN = 2  # frames at each end of a window that reach beyond its samples


def takes_audio(model: Model) -> bool:
    facts = facts_of(model)
    return facts is not None and facts.speech is not None


@only_our_errors("starting to transcribe")
def transcribe(
    model: Model,
    audio: PathOrBytes,
    *,
    language: str | None = None,
    task: str | None = None,
    max_tokens: int | None = None,
    seed: int | None = None,
    **sampling: Any,
) -> Iterator[int]:
    """Yields the tokens of the text, without those that steer the model or tell the time.

    Args:
        audio: The path of a sound file, or its bytes.
        language: A code or a name, such as "de" or "german". By default the model detects it.
        task: "transcribe", or "translate" for English whatever the language.
        seed, sampling: As for `generate`.
    """
    if max_tokens is not None and (not isinstance(max_tokens, Integral) or max_tokens < 0):
        raise InputError(f"max_tokens must be an integer of at least 0, not {max_tokens!r}.")
    listener = _Listener(model, seed, sampling)
    prompt = _opening(listener.speech, language, task)
    return islice(listener.hear(read_audio(audio, listener.speech.rate), prompt), max_tokens)


def _opening(speech: Speech, language: str | None, task: str | None) -> list[int | None]:
    """The tokens after the first, with None for a language that is still to be detected."""
    language, task = language or speech.language, task or speech.task
    if not speech.languages:
        if (language or "en").lower() not in ("en", "english") or task == "translate":
            raise InputError("This model only transcribes English. Leave out language and task.")
        return [token for token in speech.forced if token is not None]
    if language is None and task is None:
        return speech.forced or [None]
    name, task = language and language.lower().strip("<|>"), task or "transcribe"
    if name is not None and name not in speech.languages:
        codes = ", ".join(sorted(code for code in speech.languages if len(code) <= 2))
        raise InputError(f"The model knows no language {language!r}. Its codes are {codes}.")
    if task not in speech.tasks:
        raise InputError(f"task must be one of {list(speech.tasks)}, not {task!r}.")
    return [None if name is None else speech.languages[name], speech.tasks[task]]


class _Listener:
    def __init__(self, model: Model, seed: int | None, sampling: dict[str, Any]) -> None:
        self._conversations, facts = conversations_of(model), facts_of(model)
        if facts is None or facts.speech is None:
            raise InputError("Only a Whisper model from export_seq2seq_lm can transcribe.")
        self._model, self._facts, self.speech = model, facts, facts.speech
        self._settings, self._seed = checked_settings(seed=seed, **sampling), seed
        self._detected_at: int | None = None  # the count of the file's calls

    def hear(self, samples: Floats, opening: list[int | None]) -> Iterator[int]:
        speech = self.speech
        opening = [token for token in opening if token is None or token != speech.no_timestamps]
        if len(samples) // speech.hop <= speech.frames:
            # Less than a frame is left out, and a recording may round to no sample at all.
            whole = np.pad(samples, (0, 1))[: speech.frames * speech.hop]
            yield from self._one_window(window_features(self._model, whole), opening)
        else:
            yield from self._many_windows(self._long_features(samples), opening)

    def _one_window(self, features: Floats, opening: list[int | None]) -> Iterator[int]:
        silencer = self.speech.no_timestamps
        prompt = self._prompt(features, opening + [silencer] * (silencer is not None))
        length = len(prompt)
        for token in self._answer(features, prompt, None):
            length += 1
            if silencer is None or token < silencer:
                yield token
        self._warn_if_full(length)

    def _many_windows(self, features: Floats, opening: list[int | None]) -> Iterator[int]:
        """Each starts where the last whole stretch of speech in the one before it ended."""
        speech, start, prompt = self.speech, 0, list[int]()
        if speech.no_timestamps is None or not self._facts.stop:
            raise InputError(
                f"The recording is longer than {speech.frames * speech.hop / speech.rate:g} "
                "seconds, and this model has no timestamps to go on by. Cut it into parts."
            )
        times = Timestamps(speech.no_timestamps, self._facts.stop[0], speech.latest_first_timestamp)

        def edit(logits: Floats, text: list[int]) -> Floats:
            return times.enforce(logits, text[len(prompt) :])

        while start < features.shape[2]:
            window = features[:, :, start : start + speech.frames]
            window = np.pad(window, ((0, 0), (0, 0), (0, speech.frames - window.shape[2])))
            prompt = prompt or self._prompt(window, opening)
            answer = list(self._answer(window, prompt, edit))
            kept, resume = times.finished(answer)
            if not resume:
                self._warn_if_full(len(prompt) + len(answer))
            yield from (token for token in kept if token < speech.no_timestamps)
            start += resume or speech.frames

    def _long_features(self, samples: Floats) -> Floats:
        """As if the front end took the whole recording at once."""
        hop, frames = self.speech.hop, self.speech.frames
        padded, count = np.pad(samples, _MARGIN * hop, "reflect"), len(samples) // hop
        windows = (
            window_features(self._model, padded[start * hop : (start + frames) * hop])
            for start in range(0, count, frames - 2 * _MARGIN)
        )
        features = np.concatenate([each[..., _MARGIN:-_MARGIN] for each in windows], 2)[..., :count]
        return np.maximum(features, features.max() - SPAN_OF_FEATURES)  # type: ignore[no-any-return]

    def _prompt(self, features: Floats, opening: list[int | None]) -> list[int]:
        """The language is the one whose token is likeliest after the first token."""
        model, start, language = self._model, self._facts.start, 0
        if None in opening:
            with model._loaded.weights.lock:
                self._encode(features)
                expect(model, 0, 0)
                model.method("forward")(np.array([[start]]), np.array([0]))
                logits = model.method("logits")()
                self._detected_at = model._loaded.weights.changes
            language = max(sorted(self.speech.languages.values()), key=logits.__getitem__)
        return [start, *(language if token is None else token for token in opening)]

    def _encode(self, features: Floats) -> None:
        if self._detected_at != self._model._loaded.weights.changes:  # else it still holds them
            self._model.method("encode")(**{FEATURES: features})

    def _answer(self, features: Floats, prompt: list[int], edit: Edit | None) -> Iterator[int]:
        longest, stops = self._conversations.context, set(self._facts.stop)
        if len(prompt) >= longest:
            raise InputError(f"A context of {longest} has no room for text. Export a larger one.")

        def begin() -> None:
            self._encode(features)
            expect(self._model, len(prompt), longest)

        answer = Answer(
            [*prompt], longest, stops, self._settings, self._seed, begin, object(), edit
        )
        return self._conversations.stream(self._model, answer)

    def _warn_if_full(self, length: int) -> None:
        if length >= (context := self._conversations.context):
            warnings.warn(
                f"The text filled the model's context of {context} tokens, so speech may be "
                "missing after it.",
                stacklevel=2,
            )
