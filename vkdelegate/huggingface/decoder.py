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

_SEARCH_STEP = 1024  # from the logits that one workgroup searches to those of the next


@dataclass(frozen=True)
class CacheLayout:
    """Layers are told apart by the order in which they run."""

    layers: list[Layer]  # an example of each call to attention
    windows: list[int | None]  # the most tokens that a query sees in each of those
    memories: list[Memory]  # an example of each convolution and recurrence
    switch: int | None  # in a sequence that is longer, all positions are encoded another way
    logits: Tensor  # an example


class Decoder(torch.nn.Module):
    """The model with a state of ours in each layer that looks back, and without its own cache.

    With several `slots`, each state has a row for each, and `forward` is told which ones to use.
    """

    logits: Tensor
    position: Tensor  # how many tokens it has read, if it cannot go back

    def __init__(
        self,
        model: Any,
        layout: CacheLayout,
        context: int,
        cache_dtype: torch.dtype | None = None,
        slots: int = 1,
    ) -> None:
        super().__init__()
        self.model, self._windows, self._context = model, layout.windows, context
        self.only_goes_forward = bool(layout.memories)

        def add_state(name: str, example: Tensor) -> None:
            self.register_buffer(name, example.new_zeros(slots, *example.shape[1:]))

        rows = () if slots == 1 else (slots,)
        self.register_buffer("logits", layout.logits.new_zeros(*rows, len(layout.logits)))
        for number, layer in enumerate(layout.layers):
            add_state(f"cache{number}", layer.empty_cache(context, cache_dtype))
        for number, memory in enumerate(layout.memories):
            add_state(f"memory{number}", memory.empty_state())
        if self.only_goes_forward:
            add_state("position", torch.tensor([0]))

    def forward(self, tokens: Tensor, start: Tensor, slots: Tensor | None = None) -> Tensor:
        windows, memories = enumerate(self._windows), count()
        positions = start[:, None] + torch.arange(tokens.shape[1])
        if self.only_goes_forward:
            position = _rows(self.position, slots)
            start = resume(tokens, start, position, self._context)
            _store(self.position, slots, torch.where(start < 0, position, start + tokens.shape[1]))

        def attention(layer: Layer) -> Tensor:
            number, window = next(windows)
            cache = self.get_buffer(f"cache{number}")
            extras = layer.softcap, layer.sinks, None, slots
            updated, result = operators.attend(
                *layer[:3], cache, start, layer.scale, window, *extras
            )
            cache.copy_(updated)
            return result  # type: ignore[no-any-return]

        def remember(memory: Memory) -> Tensor:
            state = self.get_buffer(f"memory{next(memories)}")
            updated, result = memory.run(_rows(state, slots), start)
            _store(state, slots, updated)
            return result

        logits = last_logits(self.model, tokens, positions, attention, remember)
        logits = logits[0] if slots is None else logits
        _store(self.logits, slots, logits)
        return best(logits)


class Reader(torch.nn.Module):
    """A method that returns a buffer, or its rows for some slots."""

    def __init__(self, name: str, buffer: Tensor) -> None:
        super().__init__()
        self.name = name
        self.register_buffer(name, buffer)

    def forward(self, slots: Tensor | None = None) -> Tensor:
        return _rows(self.get_buffer(self.name), slots).clone()


def _rows(state: Tensor, slots: Tensor | None) -> Tensor:
    return state if slots is None else state.index_select(0, slots)


def _store(state: Tensor, slots: Tensor | None, rows: Tensor) -> None:
    state.copy_(rows if slots is None else state.index_copy(0, slots, rows))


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
    """The first maximum's index in each row, or in the only one, as a vector.

    It takes two stages, so that many workgroups share the search. Their windows overlap, since
    padding the logits would take a pass.
    """
    count = logits.shape[-1]
    width = min(_SEARCH_STEP + count % _SEARCH_STEP, count)
    peaks, columns = logits.unfold(-1, width, _SEARCH_STEP).max(-1)
    part = peaks.argmax(-1, keepdim=True)  # any NaN counts as the maximum
    token = part * _SEARCH_STEP + columns.gather(-1, part)
    return torch.where(peaks.gather(-1, part).abs() < torch.inf, token, -1).flatten()
