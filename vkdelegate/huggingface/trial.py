"""Tries a language model on the CPU, to learn what its cache must do and whether that is enough.

Running a large model on a whole context would take minutes. So its masks and positions are
examined over the whole context, which is cheap, and its results on as many tokens as time allows.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vkdelegate.api.slots import parts
from vkdelegate.errors import Error, ExportError
from vkdelegate.huggingface.attention import Layer, MaskRule, unsupported
from vkdelegate.huggingface.decoder import CacheLayout, Decoder, last_logits
from vkdelegate.huggingface.recurrence import Memory

_FEWEST_TOKENS, _MOST_TOKENS = 4, 1024
_MOST_WORK = 4 * 10**9  # parameters times tokens
COMMON_TOKENS = 20_000  # a vocabulary's later entries are rare, special or unused
_DISAGREES = "it counts positions by itself, or does not pass all that it remembers to attention"


class _Calls(NamedTuple):
    logits: Tensor
    layers: list[Layer]
    memories: list[Memory]


def example_tokens(model: Any, length: int) -> Tensor:
    """Varied tokens after the one that opens a text, where activations are often largest."""
    config = model.config.get_text_config()
    vocabulary = min(config.vocab_size, COMMON_TOKENS)
    tokens = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0))
    first: Any = getattr(config, "bos_token_id", None)
    if first in range(config.vocab_size):
        tokens[0, 0] = first
    return tokens


def affordable_tokens(model: Any) -> Tensor:
    affordable = _MOST_WORK // sum(weight.numel() for weight in model.parameters())
    return example_tokens(model, min(max(affordable, _FEWEST_TOKENS), _MOST_TOKENS))


def cache_layout(model: Any, context: int, original: Any = None) -> CacheLayout:
    """Refuses a model that a cache of this length would make differ from the `original`."""
    with trying():
        return _Trial(model, model if original is None else original, context).run()


@contextmanager
def trying() -> Iterator[None]:
    """The model's own code runs meanwhile, so its errors are refusals and no bugs of ours."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise unsupported(f"it fails on a trial ({type(error).__name__}: {error})") from error


def check_rows_are_apart(model: Any, layout: CacheLayout, context: int) -> None:
    """Refuses a model that treats a row of a batch otherwise than it would by itself."""
    length = min(_FEWEST_TOKENS, context, layout.switch or context)
    tokens, slots = example_tokens(model, 2 * length).view(2, length), torch.arange(2)
    starts, logits = torch.tensor([length - 1, length // 2]), []
    try:
        for batches in ([slots], slots.split(1)):
            decoder = Decoder(model, layout, length, slots=2)
            for row in slots.split(1):
                decoder(tokens[row, : starts[row]], torch.tensor([0]), row)
            for rows in batches:
                decoder(tokens[rows, starts[rows], None], starts[rows], rows)
            logits.append(decoder.logits)
    except Exception as error:  # the model's own code runs here
        problem = f"it fails on a batch ({type(error).__name__}: {error})"
        raise ExportError(f"This model needs conversations=1: {problem}.") from error
    if not is_close(model, *logits):
        raise ExportError("This model needs conversations=1: it mixes the rows of a batch.")


def window_of(rule: MaskRule, longest: int) -> tuple[int | None, int]:
    """The window that a mask starts with, and how many queries keep to both of its edges."""
    zero, queries = torch.tensor(0), torch.arange(longest)
    window = int(rule(zero, zero, queries, zero).expand_as(queries).sum())
    ages = torch.tensor([-1, 0, 1, window // 2, window - 1, window])[:, None]
    keys = (queries - ages).clamp(0, longest - 1)
    expected = (keys <= queries) & (keys > queries - window)
    wrong = (rule(zero, zero, queries, keys) != expected).any(0)
    return window if window < longest else None, int(queries[wrong][0]) if wrong.any() else longest


class _Trial:
    def __init__(self, model: Any, original: Any, context: int) -> None:
        self._model, self._original = model, original
        self._longest = context  # lowered by each finding
        self._reason = ""  # for the latest one
        self._tokens = affordable_tokens(model)

    def run(self) -> CacheLayout:
        logits, layers, memories = self._observe([0, 1], masks=True)
        if not layers and not memories:
            raise unsupported("its layers do not go through AttentionInterface")
        if any(layer.bias is not None for layer in layers):
            raise unsupported("its attention uses position_bias")
        if logits.isfinite().all() and self._has_other_memory():
            raise unsupported(
                "a token reaches the next by something other than AttentionInterface "
                "and the convolutions and recurrences of Mamba and DeltaNet"
            )
        windows = {rule: self._window(rule) for rule in {layer.rule for layer in layers}}
        config = self._model.config.get_text_config()
        if getattr(config, "attn_temperature_tuning", False):  # too far off for `_compare`
            self._limit(config.floor_scale - 1, "it scales queries by a count of its own")
        switch = self._next_switch(1) if layers else None
        if switch and (second := self._next_switch(switch)):
            self._limit(second, "its positions change with the length more than once")
        by_layer = [windows[layer.rule] for layer in layers]
        layout = CacheLayout(layers, by_layer, memories, switch, logits)
        self._compare(layout)
        if self._reason:
            raise ExportError(
                f"With a cache, this model is right only up to {self._longest} tokens: beyond "
                f"them {self._reason}. Export it with context={self._longest} or less."
            )
        return layout

    def _limit(self, longest: int, reason: str) -> None:
        if longest < min(_FEWEST_TOKENS, self._longest):
            raise unsupported(reason)
        if longest < self._longest:
            self._longest, self._reason = longest, reason

    def _observe(self, positions: list[int], masks: bool = False) -> _Calls:
        """What each layer is asked. It gives zeros, so no token reaches another by it."""
        layers: list[Layer] = []
        memories: list[Memory] = []

        def attention(layer: Layer) -> Tensor:
            layers.append(layer)
            return layer.zeros()

        def remember(memory: Memory) -> Tensor:
            memories.append(memory)
            return memory.zeros()

        tokens, places = self._tokens[:, : len(positions)], torch.tensor([positions])
        logits = last_logits(self._model, tokens, places, attention, remember, masks=masks)
        return _Calls(logits[0], layers, memories)

    def _has_other_memory(self) -> bool:
        """A NaN shows any way from one token to the next, however little these weights use it."""

        def spoil_first(_: Any, tokens: Any, embedded: Tensor) -> Tensor:
            return embedded.index_fill(1, torch.tensor([0]), torch.nan)

        with self._model.get_input_embeddings().register_forward_hook(spoil_first):
            logits, layers, memories = self._observe([0, 1])
        second = [each[:, :, 1] for layer in layers for each in layer[:3]]
        second += [each for memory in memories for each in memory.of_token(1)]
        return any(each.isnan().any() for each in (logits, *second))

    def _window(self, rule: MaskRule | None) -> int | None:
        if rule is None:
            return None
        window, longest = window_of(rule, self._longest)
        self._limit(longest, "its mask is neither causal nor a sliding window")
        return window

    def _next_switch(self, position: int) -> int | None:
        """The first later position whose presence changes how this one is encoded."""

        def encoded(last: int) -> Tensor:
            layers = self._observe([position, last]).layers
            return torch.cat([each[0, :, 0].flatten() for layer in layers for each in layer[:2]])

        def differs(last: int) -> bool:
            return not torch.allclose(encoded(last), alone, rtol=0, atol=0, equal_nan=True)

        alone, later = encoded(position), range(position + 1, self._longest)
        return (
            later[bisect_left(later, True, key=differs)] if later and differs(later[-1]) else None
        )

    def _compare(self, layout: CacheLayout) -> None:
        lengths = range(2, min(self._longest, self._tokens.shape[1]) + 1)
        if self._disagrees(layout, lengths[-1]):
            wrong = lengths[bisect_left(lengths, True, key=lambda n: self._disagrees(layout, n))]
            self._limit(wrong - 1, _DISAGREES)

    def _disagrees(self, layout: CacheLayout, length: int) -> bool:
        """Whether a prompt and one step, read as `generate` does, end unlike the model itself."""
        model, tokens = self._original, self._tokens[:, :length]
        expected = own_logits(model, input_ids=tokens, logits_to_keep=1)
        decoder = Decoder(self._model, layout, length)
        for known, wanted in ((0, length - 1), (length - 1, length)):
            for start, end in parts(known, wanted, layout.switch, not decoder.only_goes_forward):
                decoder(tokens[:, start:end], torch.tensor([start]))
        return not is_close(model, decoder.logits, expected)


def own_logits(model: Any, **arguments: Any) -> Tensor:
    """After the last token, as transformers computes them."""
    logits: Tensor = model(**arguments, use_cache=False).logits[0, -1].float()
    if not logits.isfinite().all():
        raise ExportError("The model's logits are not finite in PyTorch. Load it in float32.")
    return logits


def is_close(model: Any, found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 if model.dtype == torch.float32 else 1e-1
    return bool((found - expected).norm() <= tolerance * expected.norm())
