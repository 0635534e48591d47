"""Generates tokens with a program that `export_causal_lm` made."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral, Real
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vkdelegate.api.model import Model
from vkdelegate.api.signature import TensorInput
from vkdelegate.errors import InputError
from vkdelegate.kernels.launch import power_of_two_above, power_of_two_below

_MOST_TOKENS_AT_ONCE = 512  # a longer prompt is read in parts, which bounds memory

# For each loaded program, the answer whose tokens are in its cache.
_owners: WeakKeyDictionary[object, object] = WeakKeyDictionary()


def generate(
    model: Model,
    prompt: ArrayLike,
    max_tokens: int,
    *,
    stop: int | Iterable[int] = (),
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
) -> Iterator[int]:
    """Yields the tokens that follow `prompt`. A model has one cache, so it serves one at a time.

    Args:
        model: A loaded program from `export_causal_lm`.
        prompt: Token ids, of shape [n] or [1, n].
        max_tokens: The most tokens to yield.
        stop: The tokens that end the answer. They are not yielded.
        temperature: 0 takes the likeliest token, which the GPU picks. More samples.
        top_p: Samples among the fewest likeliest tokens whose probabilities add up to this.
        seed: Makes sampling repeatable.
    """
    most_at_once = _tokens_per_call(model)
    tokens = np.asarray(prompt)
    if not tokens.size or tokens.dtype.kind not in "iu" or tokens.shape[:-1] not in ((), (1,)):
        raise InputError("The prompt must be one sequence of at least one token id.")
    if not isinstance(max_tokens, Integral) or max_tokens < 0:
        raise InputError(f"max_tokens must be an integer of at least 0, not {max_tokens!r}.")
    if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
        raise InputError(f"temperature must be a number of at least 0, not {temperature!r}.")
    if not isinstance(top_p, Real) or not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise InputError(f"seed must be an integer of at least 0, not {seed!r}.")
    logits, random = model.method("logits"), np.random.default_rng(seed)

    def choose(likeliest: int) -> int:
        return sample(logits(), temperature, top_p, random.random()) if temperature else likeliest

    stops = set(stop) if isinstance(stop, Iterable) else {stop}
    row = tokens.astype(np.int64).reshape(1, -1)
    return _stream(model.method("forward"), row, most_at_once, max_tokens, stops, choose)


def _stream(
    forward: Model,
    prompt: NDArray[np.int64],
    most_at_once: int,
    max_tokens: int,
    stops: set[int],
    choose: Callable[[int], int],
) -> Iterator[int]:
    owner = _owners[forward._loaded] = object()
    length = prompt.shape[1]
    *earlier, (start, _) = _parts(length, most_at_once)
    for first, end in earlier:
        forward(prompt[:, first:end], np.array([first], np.int64))
    tokens = prompt[:, start:]
    for following in range(length, length + max_tokens):
        if _owners[forward._loaded] is not owner:
            raise InputError(
                "A later call of generate has taken over this model's cache. "
                "Load the model once for each answer that is in progress."
            )
        token = choose(int(forward(tokens, np.array([start], np.int64))[0]))
        if token in stops:
            return
        yield token
        tokens, start = np.array([[token]], np.int64), following


def _tokens_per_call(model: Model) -> int:
    if isinstance(model, Model) and {"forward", "logits"} <= set(model.methods):
        match model.method("forward")._method.signature.inputs:
            case [TensorInput(bounds=(_, (_, context))), _]:
                return min(context, _MOST_TOKENS_AT_ONCE)
    raise InputError("generate takes a loaded model that vkdelegate.export_causal_lm made.")


def _parts(length: int, most: int) -> Iterator[tuple[int, int]]:
    """Spans whose lengths are powers of two, the last of which may overlap the one before it.
    Planning for a new length takes longer than reading some tokens twice."""
    longest, end = power_of_two_below(min(length, most)), 0
    while end < length:
        size = min(power_of_two_above(length - end), longest)
        end = min(end + size, length)
        yield end - size, end


def sample(logits: NDArray[Any], temperature: float, top_p: float, uniform: float) -> int:
    """The token at the fraction `uniform` of the probability that `top_p` leaves."""
    if not np.isfinite(highest := logits.max()):
        raise InputError("The model's logits are not finite. Export it with precision='fp32'.")
    weights = np.exp((logits.astype(np.float64) - highest) / temperature)
    total = weights.sum()
    # The tokens below this weight add up to less than what is cut, so they need no sorting.
    tokens = np.flatnonzero(weights >= (1 - top_p) * total / len(weights))
    if top_p < 1:
        tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
    totals = np.cumsum(weights[tokens])
    kept = totals[np.searchsorted(totals[:-1], top_p * total)]
    return int(tokens[np.searchsorted(totals, uniform * kept, side="right")])
