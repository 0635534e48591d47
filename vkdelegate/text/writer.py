"""Answers in text, with the tokenizer and the settings that a model's file carries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from vkdelegate.api.conversations import conversations_of
from vkdelegate.api.generation import generate
from vkdelegate.api.model import Model
from vkdelegate.errors import InputError
from vkdelegate.text import defaults
from vkdelegate.text.carried import DESCRIPTION, read_settings
from vkdelegate.text.template import Message
from vkdelegate.text.tokenizer import Tokenizer

_ANSWER_SHARE = 4  # a conversation leaves at least this part of the context for the answer


class Writer:
    """`chosen` overrides the file's sampling."""

    def __init__(
        self,
        model: Model,
        chosen: Mapping[str, Any],
        max_tokens: int | None,
    ) -> None:
        description = read_settings(model.files, DESCRIPTION)
        if description and "context" not in description:
            raise InputError(
                f"The model is for {description.get('task')}, and writes no text. Use "
                "`vkdelegate run`, or vkdelegate.from_pretrained with a pipeline."
            )
        self._model, self._max_tokens = model, max_tokens
        self.notes: list[str] = []  # what the user should know, beside the answers
        self.tokenizer = Tokenizer(model.files)
        self._context = description.get("context") or conversations_of(model).context
        self._config = read_settings(model.files, "generation_config.json")
        self._sampling = defaults.sampling(self._config, chosen)
        self._stop = self._config.get("eos_token_id", self.tokenizer.end)
        if unapplied := defaults.unapplied(self._config, False):
            self.notes.append(
                f"These settings of the model are not applied: {', '.join(unapplied)}."
            )

    def check_chats(self) -> None:
        if self.tokenizer.template is None:
            raise InputError(
                "The model has no chat template, so it holds no conversation and takes no system "
                "message. Give `vkdelegate generate` one plain text."
            )

    def complete(self, text: str) -> Iterator[str]:
        """What follows a plain text."""
        return self._write(self.tokenizer.encode(text))

    def reply(self, messages: Sequence[Message]) -> Iterator[str]:
        """The next message. The oldest turns are left out if the context cannot hold them."""
        self.check_chats()
        room = min(self._max_tokens or self._context, self._context // _ANSWER_SHARE)
        system = [each for each in messages if each["role"] == "system"]
        turns = [each for each in messages if each["role"] != "system"]
        for skipped in range(0, len(turns), 2):
            text = self.tokenizer.render(system + turns[skipped:])
            prompt = self.tokenizer.encode(text, add_special_tokens=False)
            if len(prompt) + room <= self._context:
                break
        pieces = self._write(prompt)
        if skipped:
            self.notes.append(f"The context is full, so the first {skipped} messages are left out.")
        return pieces

    def _write(self, prompt: list[int]) -> Iterator[str]:
        room = self._context - len(prompt)
        if not prompt or room <= 0:
            raise InputError(
                f"The text has {len(prompt)} tokens, and must have 1 to {self._context - 1} to "
                "leave room for an answer. For longer texts, export with a larger --context."
            )
        asked = self._max_tokens
        count = min(room, asked or defaults.most_tokens(self._config, len(prompt)) or room)
        tokens = generate(self._model, prompt, count, stop=self._stop, **self._sampling)
        cause = "the context is full" if count == room else "the model's limit; see --max-tokens"
        return self._decode(tokens, None if count == asked else count, cause)

    def _decode(self, tokens: Iterable[int], limit: int | None, cause: str) -> Iterator[str]:
        written: list[int] = []
        yield from self.tokenizer.decode(_recorded(tokens, written))
        if len(written) == limit:
            self.notes.append(f"The answer is cut short at {limit} tokens: {cause}.")


def _recorded(tokens: Iterable[int], record: list[int]) -> Iterator[int]:
    for token in tokens:
        record.append(token)
        yield token
