"""Answers in text, with the tokenizer and the settings that a model's file carries."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import dropwhile
from typing import Any

from vkdelegate.api import speech
from vkdelegate.api.audio import read_audio
from vkdelegate.api.conversations import conversations_of
from vkdelegate.api.encoding import TOKENS
from vkdelegate.api.generation import checked_settings, generate
from vkdelegate.api.inspector import Inspector
from vkdelegate.api.model import Model
from vkdelegate.api.seq2seq_facts import facts_of
from vkdelegate.api.signature import TensorInput
from vkdelegate.errors import InputError
from vkdelegate.text import defaults
from vkdelegate.text.carried import DESCRIPTION, read_settings
from vkdelegate.text.pictures import read_picture
from vkdelegate.text.prompts import Prompts
from vkdelegate.text.template import Message

_PIXELS, _SAMPLES = "pixel_values", "input_values"
_HEARING = "automatic-speech-recognition"
_ANSWER_SHARE = 4  # a conversation leaves at least this part of the context for the answer


class Writer:
    """`chosen` overrides the file's sampling."""

    def __init__(self, model: Model, chosen: Mapping[str, Any], max_tokens: int | None) -> None:
        description = read_settings(model.files, DESCRIPTION)
        if "output" in description:
            raise InputError(
                f"The model is for {description.get('task')}, and writes no text by itself. Use "
                "`vkdelegate run`, or vkdelegate.from_pretrained with a pipeline."
            )
        self._model, self._max_tokens, self._facts = model, max_tokens, facts_of(model)
        self._context = conversations_of(model).context
        self.prompts = Prompts(model.files)
        self._config = read_settings(model.files, "generation_config.json")
        self._sampling = defaults.sampling(self._config, chosen)
        checked_settings(**self._sampling)  # before anyone types a turn
        self._stop = self._config.get("eos_token_id", self.prompts.tokenizer.end)
        self.hears = speech.takes_audio(model) or description.get("task") == _HEARING
        encoded = Inspector(model.method("encode")).signature.inputs if self._facts else []
        self._sources = {each.name: each for each in encoded if isinstance(each, TensorInput)}
        self._picture: dict[str, Any] = {}
        self.notes: list[str] = []  # what the user should know, beside the answers
        if unapplied := defaults.unapplied(self._config, has_encoder=self._facts is not None):
            self.notes.append(f"The model's {', '.join(unapplied)} cannot be applied.")

    @property
    def only_sees(self) -> bool:
        """Whether a picture is all that its encoder reads."""
        return _PIXELS in self._sources

    def look_at(self, path: str) -> None:
        """Every later answer is about this picture."""
        self._picture = {_PIXELS: self.prompts.picture_steps.pixel_values(read_picture(path))}

    def transcribe(self, sound: str | bytes, **options: Any) -> Iterator[str]:
        if self._facts and not speech.takes_audio(self._model):
            if any(options.values()):
                raise InputError("--language and --translate are for Whisper. Leave them out.")
            return self._write([self._facts.start], {_SAMPLES: self._samples(sound)})
        tokens = speech.transcribe(
            self._model, sound, max_tokens=self._max_tokens, **options, **self._sampling
        )
        pieces = dropwhile(str.isspace, self.prompts.tokenizer.decode(tokens))
        return (piece if at else piece.lstrip() for at, piece in enumerate(pieces))

    def complete(self, text: str) -> Iterator[str]:
        """What follows a plain text, or what a model with an encoder makes of it."""
        if self._facts and self._picture:
            return self._write([self._facts.start], self._picture)
        return self._answer(self.prompts.of_text(text, bool(self._picture)))

    def reply(self, messages: Sequence[Message]) -> Iterator[str]:
        """The next message. The oldest turns are left out if the context cannot hold them."""
        room = min(self._max_tokens or self._context, self._context // _ANSWER_SHARE)
        system = [each for each in messages if each["role"] == "system"]
        turns = [each for each in messages if each["role"] != "system"]

        def prompt(skipped: int) -> list[int]:
            return self.prompts.of_conversation(system + turns[skipped:], bool(self._picture))

        starts = range(0, len(turns) - 1, 2)  # if none of these fits, the last turn goes alone
        skipped = 2 * bisect_left(
            starts, True, key=lambda n: len(prompt(n)) + room <= self._context
        )
        pieces = self._answer(prompt(skipped))
        if skipped:
            self.notes.append(f"The context is full, so the first {skipped} messages are left out.")
        return pieces

    def _samples(self, sound: str | bytes) -> Any:
        """As Wav2Vec2's feature extractor gives them."""
        files = self._model.files
        own = read_settings(files, "processor_config.json").get("feature_extractor")
        own = own or read_settings(files, "preprocessor_config.json")
        if own.get("feature_extractor_type") != "Wav2Vec2FeatureExtractor":
            raise InputError(
                "This model needs transformers' own feature extractor. In Python, pass what that "
                "makes to vkdelegate.generate as `inputs`."
            )
        samples = read_audio(sound, own["sampling_rate"])
        if own.get("do_normalize"):
            return (samples - samples.mean()) / (samples.var() + 1e-7) ** 0.5
        return samples

    def _answer(self, tokens: list[int]) -> Iterator[str]:
        if not tokens:
            raise InputError("The text is empty.")
        if not self._facts:
            return self._write(tokens, self._picture)
        if TOKENS in self._sources and len(tokens) > (most := self._sources[TOKENS].bounds[1][1]):
            raise InputError(
                f"The text has {len(tokens)} tokens, and the model reads {most}. Shorten it, or "
                "export with a larger --context."
            )
        return self._write([self._facts.start], {TOKENS: tokens})

    def _write(self, prompt: list[int], inputs: Mapping[str, Any]) -> Iterator[str]:
        if (room := self._context - len(prompt)) <= 0:
            raise InputError(
                f"The text has {len(prompt)} tokens, which leave no room for an answer in the "
                f"context of {self._context}. Shorten it, or export with a larger --context."
            )
        count = min(
            room, self._max_tokens or defaults.most_tokens(self._config, len(prompt)) or room
        )
        options = {"inputs": inputs or None, "stop": self._stop, **self._sampling}
        cause = "the context is full" if count == room else "the model's limit; see --max-tokens"
        return self._decode(generate(self._model, prompt, count, **options), count, cause)

    def _decode(self, tokens: Iterable[int], limit: int, cause: str) -> Iterator[str]:
        written: list[int] = []
        yield from self.prompts.tokenizer.decode(_recorded(tokens, written))
        if len(written) == limit != self._max_tokens:
            self.notes.append(f"The answer is cut short at {limit} tokens: {cause}.")


def _recorded(tokens: Iterable[int], record: list[int]) -> Iterator[int]:
    for token in tokens:
        record.append(token)
        yield token
