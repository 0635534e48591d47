"""What each slot of a language model's cache holds, and so what a text still needs read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from vkdelegate.kernels.launch import power_of_two_above, power_of_two_below

_MOST_TOKENS_AT_ONCE = 512  # a longer prompt is read in parts, which bounds memory

Span = tuple[int, int]


@dataclass(eq=False)
class Slot:
    """The memory of one conversation."""

    number: int
    switch: int | None  # in a text that is longer, LongRoPE encodes all positions another way
    can_go_back: bool  # a recurrent layer keeps only what it has made of all its tokens
    tokens: list[int] = field(default_factory=list)
    last_part: Span = (0, 0)  # of the latest prompt
    inputs: object = None  # stands for all else that the model was given with those tokens

    def forget(self) -> None:
        self.tokens, self.last_part = [], (0, 0)

    def reusable(self, text: list[int]) -> int:
        """How many of the text's first tokens need no reading. The last does, for its logits."""
        pairs = enumerate(zip(self.tokens, text))
        common = next((at for at, (a, b) in pairs if a != b), min(len(self.tokens), len(text)))
        if self.is_past_switch(len(self.tokens)) != self.is_past_switch(len(text)):
            return 0
        if not self.can_go_back:
            return common if len(self.tokens) == common < len(text) else 0
        if common == len(text) == self.last_part[1]:
            return self.last_part[0]  # the same parts round alike, so the answer is the same too
        return min(common, len(text) - 1)

    def prepare_for(self, prompt: list[int]) -> list[Span]:
        """The spans of it to read. From now on the slot counts as holding it."""
        spans = list(parts(self.reusable(prompt), len(prompt), self.switch, self.can_go_back))
        self.tokens, self.last_part = list(prompt), spans[-1]
        return spans

    def is_past_switch(self, length: int) -> bool:
        return self.switch is not None and length > self.switch


def parts(known: int, length: int, switch: int | None, overlaps: bool = True) -> Iterator[Span]:
    """The spans to read so that a cache of `known` tokens comes to hold `length`.

    Their lengths are powers of two, and the last may overlap the one before it: planning for a new
    length takes longer than reading some tokens twice. A recurrent model cannot read any twice,
    so without `overlaps` the parts get shorter until they end at `length`.
    """
    if switch is not None and known <= switch < length:
        # LongRoPE encodes a whole part by its last position, so the first must pass the switch.
        known = switch + 1
        yield 0, known
    longest = power_of_two_below(min(length, _MOST_TOKENS_AT_ONCE))
    rounded = power_of_two_above if overlaps else power_of_two_below
    while known < length:
        size = min(rounded(length - known), longest)
        known = min(known + size, length)
        yield known - size, known


def part_lengths(context: int, switch: int | None) -> list[int]:
    """Every length that `parts` can give."""
    lengths = {1 << power for power in range(min(context, _MOST_TOKENS_AT_ONCE).bit_length())}
    return sorted(lengths | {switch + 1} if switch is not None and switch < context else lengths)
