"""The tokens that a model's `generation_config` bars or forces, applied on the GPU."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from vkdelegate.text import defaults


def unapplied_settings(config: Any) -> list[str]:
    found = defaults.unapplied(config.to_diff_dict(), has_encoder=True)
    has_phrases = any(len(word) > 1 for word in config.bad_words_ids or ())
    return found + ["bad_words_ids of several tokens"] * has_phrases


class TokenRules(torch.nn.Module):
    """Each rule means what its logits processor does in transformers."""

    span: Tensor  # the length of the prompt, and that of the text when the answer is complete
    text: Tensor
    # Each marks some tokens of the vocabulary.
    bad: Tensor | None
    ends: Tensor | None
    forced_first: Tensor | None
    forced_last: Tensor | None
    suppressed: Tensor | None
    suppressed_first: Tensor | None

    def __init__(self, config: Any, vocabulary: int, context: int) -> None:
        super().__init__()
        self._vocabulary, self._ngram = vocabulary, config.no_repeat_ngram_size or 0
        self._min_length, self._min_new = config.min_length or 0, config.min_new_tokens or 0
        ends = listed(config.eos_token_id)
        bad = [word[0] for word in config.bad_words_ids or () if len(word) == 1]
        self._mark("bad", set(bad) - set(ends))
        self._mark("ends", ends if self._min_length or self._min_new else ())
        self._mark("forced_first", listed(config.forced_bos_token_id))
        self._mark("forced_last", listed(config.forced_eos_token_id))
        self._mark("suppressed", listed(config.suppress_tokens))
        self._mark("suppressed_first", listed(config.begin_suppress_tokens))
        self.register_buffer("span", torch.zeros(2, dtype=torch.int64))
        if self._ngram:
            self.register_buffer("text", torch.zeros(context + self._ngram, dtype=torch.int64))

    @property
    def reads_span(self) -> bool:
        return any(
            each is not None for each in (self.ends, self.forced_last, self.suppressed_first)
        )

    def forward(self, logits: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        """The logits after `tokens` [n], which are the last of the text so far."""
        length, (begin, end) = positions[-1] + 1, self.span
        if self._ngram:
            logits = _without(logits, self._repeats(tokens, positions))
        logits = _without(logits, self.bad)
        is_early = (length < self._min_length) | (length < begin + self._min_new)
        logits = _without(logits, self.ends, is_early)
        for forced, is_due in (
            (self.forced_first, length == 1),
            (self.forced_last, length == end - 1),
        ):
            if forced is not None:
                logits = torch.where(is_due, _without(torch.zeros_like(logits), ~forced), logits)
        if self.forced_first is not None:
            begin = begin + (begin == 1)
        return _without(_without(logits, self.suppressed), self.suppressed_first, length == begin)

    def _repeats(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Marks each token that would end an n-gram which the text already has."""
        self.text.index_copy_(0, positions, tokens)
        length, size = positions[-1] + 1, self._ngram
        starts = torch.arange(len(self.text) - size)
        grams = self.text[starts[:, None] + torch.arange(size)]
        matches = starts + size <= length
        for at in range(size - 1):
            matches = matches & (grams[:, at] == self.text[(length - size + 1 + at).clamp(0)[None]])
        spare = self._vocabulary  # also for the tokens that are read but never written
        marked = torch.where(matches, grams[:, -1].clamp(max=spare), spare)
        return torch.zeros(spare + 1, dtype=torch.bool).index_fill(0, marked, True)[:spare]

    def _mark(self, name: str, tokens: Iterable[int]) -> None:
        marks = torch.isin(
            torch.arange(self._vocabulary), torch.tensor([*tokens], dtype=torch.int64)
        )
        setattr(self, name, torch.nn.Buffer(marks) if marks.any() else None)


def _without(logits: Tensor, marks: Tensor | None, when: Tensor | None = None) -> Tensor:
    if marks is None:
        return logits
    return logits.masked_fill(marks if when is None else marks & when, -torch.inf)


def listed(tokens: Any) -> list[int]:
    return [] if tokens is None else list(torch.as_tensor(tokens).flatten().tolist())
