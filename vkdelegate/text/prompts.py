"""From a text or a conversation, and perhaps a picture, to what the model reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from vkdelegate.errors import InputError
from vkdelegate.text.carried import DESCRIPTION, read_settings, unusable
from vkdelegate.text.pictures import PictureSteps
from vkdelegate.text.template import Message
from vkdelegate.text.tokenizer import Tokenizer


class Prompts:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        description = read_settings(files, DESCRIPTION)
        self.tokenizer = Tokenizer(files)
        # A processor's template takes each message as a list of parts. A tokenizer's takes text.
        self._has_parts = bool(description.get("template_has_parts"))
        try:
            self._steps = (
                PictureSteps(**description["picture"]) if "picture" in description else None
            )
        except TypeError as error:
            raise unusable(DESCRIPTION, error) from None

    @property
    def picture_steps(self) -> PictureSteps:
        if self._steps is None:
            raise InputError(
                "This file takes no picture, or needs transformers' own processor for one. In "
                "Python, pass what that makes to vkdelegate.generate as `inputs`."
            )
        return self._steps

    def check_chats(self) -> None:
        if self.tokenizer.template is None:
            raise InputError(
                "The model has no chat template, so it holds no conversation and takes no system "
                "message. Give `vkdelegate generate` one plain text."
            )

    def of_text(self, text: str, has_picture: bool = False) -> list[int]:
        if has_picture and self.picture_steps.placeholder not in text:
            text = self.picture_steps.placeholder + text
        return self._encode(text, True, has_picture)

    def of_conversation(self, messages: Sequence[Message], has_picture: bool = False) -> list[int]:
        """The picture belongs to the user's first message."""
        self.check_chats()
        if not self._has_parts:
            return self._encode(self.tokenizer.render(messages), False, has_picture)
        text = self.tokenizer.render(in_parts(messages, {"type": "image"} if has_picture else None))
        start = self.tokenizer.special_tokens.get("bos_token")
        return self._encode(text, not (start and text.startswith(start)), has_picture)

    def _encode(self, text: str, add_special_tokens: bool, has_picture: bool) -> list[int]:
        tokens = self.tokenizer.encode(text, add_special_tokens)
        if not has_picture:
            return tokens
        steps = self.picture_steps
        marks = self.tokenizer.encode(steps.placeholder, add_special_tokens=False)
        places = [at for at, token in enumerate(tokens) if [token] == marks]
        if len(places) != 1:
            raise InputError(
                f"The prompt has {steps.placeholder} {len(places)} times, but one picture is given."
            )
        return [*tokens[: places[0]], *(steps.tokens or ()), *tokens[places[0] + 1 :]]


def in_parts(messages: Sequence[Message], picture: Mapping[str, Any] | None) -> list[Message]:
    parted = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
    if picture is not None:
        next(each for each in parted if each["role"] == "user")["content"].insert(0, picture)
    return list(parted)
