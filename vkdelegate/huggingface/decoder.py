"""A language model of transformers as modules whose buffers hold what it remembers."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from vkdelegate.backend import operators
from vkdelegate.backend.recurrence import resume
from vkdelegate.huggingface.attention import Attention, Layer, attending
from vkdelegate.huggingface.recurrence import Memory, Remember, remembering

_SEARCH_WIDTH = 1024  # the logits that one workgroup searches for the best


@dataclass(frozen=True)
class CacheLayout:
    """Layers are told apart by the order in which they run."""

    layers: list[Layer]  # an example of each call to attention
    windows: list[int | None]  # the most tokens that a query sees in each of those
    memories: list[Memory]  # an example of each convolution and recurrence
    switch: int | None  # in a sequence that is longer, all positions are encoded another way
    logits: Tensor  # an example


class Decoder(torch.nn.Module):
    """The model with a state of ours in each layer that looks back, and without its own cache."""

    logits: Tensor
    position: Tensor  # how many tokens it has read, if it cannot go back

    def __init__(
        self, model: Any, layout: CacheLayout, context: int, cache_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.model, self._windows, self._context = model, layout.windows, context
        self.only_goes_forward = bool(layout.memories)
        self.register_buffer("logits", torch.zeros_like(layout.logits))
        for number, layer in enumerate(layout.layers):
            self.register_buffer(f"cache{number}", layer.empty_cache(context, cache_dtype))
        for number, memory in enumerate(layout.memories):
            self.register_buffer(f"memory{number}", memory.empty_state())
        if self.only_goes_forward:
            self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, tokens: Tensor, start: Tensor) -> Tensor:
        windows, memories = enumerate(self._windows), count()
        positions = start[:, None] + torch.arange(tokens.shape[1])
        if self.only_goes_forward:
            start = resume(tokens, start, self.position, self._context)
            self.position.copy_(torch.where(start < 0, self.position, start + tokens.shape[1]))

        def attention(layer: Layer) -> Tensor:
            number, window = next(windows)
            cache = self.get_buffer(f"cache{number}")
            updated, result = operators.attend(
                *layer[:3], cache, start, layer.scale, window, layer.softcap, layer.sinks
            )
            cache.copy_(updated)
            return result  # type: ignore[no-any-return]

        def remember(memory: Memory) -> Tensor:
            state = self.get_buffer(f"memory{next(memories)}")
            updated, result = memory.run(state, start)
            state.copy_(updated)
            return result

        logits = last_logits(self.model, tokens, positions, attention, remember)[0]
        self.logits.copy_(logits)
        return best(logits)


class Reader(torch.nn.Module):
    """A method that returns a buffer."""

    def __init__(self, name: str, buffer: Tensor) -> None:
        super().__init__()
        self.name = name
        self.register_buffer(name, buffer)

    def forward(self) -> Tensor:
        return self.get_buffer(self.name).clone()


def last_logits(
    model: Any,
    tokens: Tensor,
    positions: Tensor,
    attention: Attention,
    remember: Remember,
    *,
    masks: bool = False,
) -> Tensor:
    """From tokens and positions [batch, n] to [batch, vocabulary]. The model keeps no cache."""
    # Without it, transformers adds a rule for several sequences that are packed into one.
    unpadded = {"attention_mask": torch.ones_like(tokens)} if masks else {}
    with attending(model, attention, masks), remembering(model, remember):
        output = model(
            input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=1, **unpadded
        )
    return output.logits[:, -1].float()  # type: ignore[no-any-return]


def best(logits: Tensor) -> Tensor:
    """The first maximum's index, in two stages so that many workgroups share the search."""
    padded = torch.nn.functional.pad(logits, (0, -len(logits) % _SEARCH_WIDTH), value=-torch.inf)
    peaks, columns = padded.view(-1, _SEARCH_WIDTH).max(1)
    row = peaks.argmax(0, keepdim=True)  # any NaN counts as the maximum
    return torch.where(peaks[row].abs() < torch.inf, row * _SEARCH_WIDTH + columns[row], -1)
