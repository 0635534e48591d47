"""The tokenizer and the chat template that a file carries."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import tokenizers

from vkdelegate.errors import FormatError, InputError
from vkdelegate.text import template
from vkdelegate.text.carried import read_settings, read_text, unusable

VOCABULARY = "tokenizer.json"
_TEMPLATE = "chat_template.jinja"
_INCOMPLETE = "\ufffd"  # what a part of a character decodes to
# transformers' `clean_up_tokenization_spaces` takes the spaces out of these.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNSETTLED = re.compile(r"( [^ ]{0,3})*\Z")  # an ending that may yet become one of them


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        if VOCABULARY not in files:
            raise FormatError(
                f"The file carries no {VOCABULARY}, so it cannot take text. Make it with "
                "`vkdelegate export` from a model that has one, or pass token ids to "
                "vkdelegate.generate in Python."
            )
        vocabulary = read_text(files, VOCABULARY)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(vocabulary)
        except Exception as error:  # the library raises nothing more specific
            raise unusable(VOCABULARY, error) from None
        settings = read_settings(files, "tokenizer_config.json")
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
        self._cleans_up = bool(settings.get("clean_up_tokenization_spaces")) and not isinstance(
            self._tokenizer.model, tokenizers.models.BPE
        )
        self.special_tokens: dict[str, str] = {
            name: value for name, value in settings.items() if _is_token(name, value)
        }
        self.template = read_text(files, _TEMPLATE) if _TEMPLATE in files else None

    @property
    def end(self) -> int | None:
        """The token that ends a text."""
        return self._tokenizer.token_to_id(self.special_tokens.get("eos_token", ""))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError(
                f"The text is not valid UTF-8, at character {error.start + 1}. Convert it first."  # type: ignore[attr-defined]
            ) from None
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:
            raise InputError(f"The model's tokenizer cannot read the text: {error}") from None

    def render(self, messages: Sequence[template.Message]) -> str:
        return template.render(self.template or "", messages, self.special_tokens)

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text in pieces of whole characters, each as soon as it is certain."""
        pieces = self._pieces(tokens)
        return _cleaned_up(pieces) if self._cleans_up else pieces

    def _pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        # A token's text depends on the one before, so the last piece is decoded again each time.
        last: list[int] = []
        pending: list[int] = []
        piece = ""
        for token in tokens:
            pending.append(token)
            piece = self._tokenizer.decode(last + pending)[len(self._tokenizer.decode(last)) :]
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                last, pending, piece = pending, [], ""
        if piece:
            yield piece


def _is_token(name: str, value: object) -> bool:
    return name.endswith("_token") and isinstance(value, str)


def _cleaned_up(pieces: Iterable[str]) -> Iterator[str]:
    held = ""
    for piece in pieces:
        held += piece
        if settled := _UNSETTLED.sub("", held, count=1):
            held = held[len(settled) :]
            yield _clean_up(settled)
    yield _clean_up(held)


def _clean_up(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text
