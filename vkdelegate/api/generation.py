"""Generates tokens with a program that `export_causal_lm` or `export_seq2seq_lm` made."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from vkdelegate.api.encoding import encoder_call
from vkdelegate.api.model import Model
from vkdelegate.api.sampler import Sampler
from vkdelegate.api.signature import TensorInput
from vkdelegate.errors import InputError, only_our_errors
from vkdelegate.kernels.launch import power_of_two_above, power_of_two_below
from vkdelegate.kernels.sampler import Settings, set_uniform
from vkdelegate.runtime import conversion

_MOST_TOKENS_AT_ONCE = 512  # a longer prompt is read in parts, which bounds memory

# For each loaded program, the answer whose tokens are in its cache.
_owners: WeakKeyDictionary[object, object] = WeakKeyDictionary()
_samplers: WeakKeyDictionary[object, Sampler] = WeakKeyDictionary()

# From a text, and the spans of it that the model has yet to read, to the next token or -1.
_Chooser = Callable[[list[int], list[tuple[int, int]]], int]


@only_our_errors("starting to generate")
def generate(
    model: Model,
    prompt: ArrayLike,
    max_tokens: int,
    *,
    inputs: Mapping[str, ArrayLike] | None = None,
    stop: int | Iterable[int] | None = (),
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
) -> Iterator[int]:
    """Yields the tokens that follow `prompt`. A model has one cache, so it serves one at a time.

    As in transformers, the penalty comes first, and then temperature, top_k, top_p and min_p.

    Args:
        model: A loaded program from `export_causal_lm` or `export_seq2seq_lm`.
        prompt: Token ids, of shape [n] or [1, n]. After an encoder, the decoder's first tokens.
        max_tokens: The most tokens to yield.
        inputs: What the model reads before the prompt, by transformers' names, such as an
            encoder's `input_ids` or `input_features`.
        stop: The tokens that end the answer. They are not yielded.
        temperature: 0 takes the likeliest token. More samples.
        top_k: Samples among this many likeliest tokens, and any that tie with the last. 0 is all.
        top_p: Samples among the fewest likeliest tokens whose probabilities add up to this.
        min_p: Leaves out the tokens whose probability is below this share of the highest.
        repetition_penalty: Divides the positive logits of the tokens in the prompt and the answer
            so far, and multiplies their negative ones.
        seed: Makes sampling repeatable.
    """
    context = _context(model)
    tokens, stops = _prompt_tokens(prompt), _stop_tokens(stop)
    if not isinstance(max_tokens, Integral) or max_tokens < 0:
        raise InputError(f"max_tokens must be an integer of at least 0, not {max_tokens!r}.")
    settings = _settings(temperature, top_k, top_p, min_p, repetition_penalty)
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise InputError(f"seed must be an integer of at least 0, not {seed!r}.")
    is_greedy = not settings.temperature and settings.repetition_penalty == 1
    choose = _greedy(model) if is_greedy else _sampling(model, settings, seed)
    switch = int(model.method("switch")()) if "switch" in model.methods else None
    begin = _beginning(model, inputs, len(tokens), min(int(max_tokens), context + 1))
    return _stream(model, tokens, context, switch, int(max_tokens), stops, choose, begin)


def _beginning(model: Model, inputs: Any, length: int, max_tokens: int) -> Callable[[], None]:
    """What comes before a prompt of this length."""
    encode = encoder_call(model, inputs)

    def begin() -> None:
        if encode:
            encode()
        if "expect" in model.methods:  # some tokens are forced or barred first or last
            model.method("expect")(np.array([length, length + max_tokens], np.int64))

    return begin


def _settings(
    temperature: float, top_k: int | None, top_p: float, min_p: float | None, penalty: float
) -> Settings:
    top_k, min_p = 0 if top_k is None else top_k, 0.0 if min_p is None else min_p
    if not isinstance(temperature, Real) or not 0 <= temperature <= sys.float_info.max:
        raise InputError(f"temperature must be a number of at least 0, not {temperature!r}.")
    if not isinstance(top_k, Integral) or top_k < 0:
        raise InputError(f"top_k must be an integer of at least 0, not {top_k!r}.")
    if not isinstance(top_p, Real) or not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
    if not isinstance(min_p, Real) or not 0 <= min_p <= 1:
        raise InputError(f"min_p must be from 0 to 1, not {min_p!r}.")
    if not isinstance(penalty, Real) or not 0 < penalty <= sys.float_info.max:
        raise InputError(f"repetition_penalty must be a number above 0, not {penalty!r}.")
    return Settings(float(temperature), int(top_k), float(top_p), float(min_p), float(penalty))


def _greedy(model: Model) -> _Chooser:
    forward, logits = model.method("forward"), model.method("logits")

    def choose(tokens: list[int], spans: list[tuple[int, int]]) -> int:
        likeliest = _read(forward, tokens, spans)
        # Without a finite best score, `forward` gives -1. In files of release 0.1.0 it gives the
        # first NaN's place: 0 if they have spread, and from the first step if a weight is one.
        is_suspect = likeliest == 0 or spans[0][0] == 0
        return -1 if is_suspect and not np.isfinite(logits().max()) else likeliest

    return choose


def _sampling(model: Model, settings: Settings, seed: int | None) -> _Chooser:
    forward, logits = model.method("forward"), model.method("logits")
    if model._loaded not in _samplers:
        _samplers[model._loaded] = Sampler(model._loaded, len(logits()))
    sampler, words, random = _samplers[model._loaded], settings.words(), np.random.default_rng(seed)

    def choose(tokens: list[int], spans: list[tuple[int, int]]) -> int:
        set_uniform(words, random.random())
        if (start := spans[0][0]) and sampler.can_step:
            return sampler.step(tokens[start], start, words)
        # With the sampler in it, each length of a prompt's parts would need a second plan.
        _read(forward, tokens, spans)
        return sampler.draw(logits(), tokens, words)

    return choose


def _read(forward: Model, tokens: list[int], spans: list[tuple[int, int]]) -> int:
    """Gives the likeliest token after them."""
    for start, end in spans:
        best = forward(np.array([tokens[start:end]], np.int64), np.array([start], np.int64))
    return int(best[0])


def _stream(
    model: Model,
    tokens: list[int],
    context: int,
    switch: int | None,
    max_tokens: int,
    stops: set[int],
    choose: _Chooser,
    begin: Callable[[], None],
) -> Iterator[int]:
    owner = _owners[model._loaded] = object()
    known, overlaps = 0, "position" not in model.methods
    begin()
    for _ in range(max_tokens):
        if _owners[model._loaded] is not owner:
            raise InputError(
                "A later call of generate has taken over this model's cache. "
                "Load the model once for each answer that is in progress."
            )
        if len(tokens) > context:
            raise InputError(
                f"The prompt and the answer so far have {len(tokens)} tokens, which do not fit in "
                f"the context of {context}. Ask for fewer, or export with a larger `context`."
            )
        token = choose(tokens, list(parts(known, len(tokens), switch, overlaps)))
        if token < 0:
            raise InputError(
                "The model's logits are not finite. If it overflows float16, export it with "
                "precision='fp32'."
            )
        if token in stops:
            return
        yield token
        known = len(tokens)
        tokens.append(token)


def parts(
    known: int, length: int, switch: int | None, overlaps: bool = True
) -> Iterator[tuple[int, int]]:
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


def _context(model: Model) -> int:
    if isinstance(model, Model) and {"forward", "logits"} <= set(model.methods):
        match model.method("forward")._method.signature.inputs:
            case [TensorInput(bounds=(_, (_, context))), TensorInput(shape=(1,))]:
                return context
    raise InputError(
        "generate takes a loaded model that vkdelegate.export_causal_lm made, or export_seq2seq_lm."
    )


def _prompt_tokens(prompt: Any) -> list[int]:
    wanted = (
        "The prompt must be one sequence of at least one token id, such as a tokenizer's input_ids"
    )
    if not (_is_listed(prompt) or isinstance(prompt, int) or hasattr(prompt, "__array__")):
        raise InputError(f"{wanted}, not a {type(prompt).__name__}.")
    try:
        tokens, found = conversion.unwrap(list(prompt) if _is_listed(prompt) else prompt, "It")
    except InputError as error:
        raise InputError(f"{wanted}. {error}") from None
    if not tokens.size or "int" not in found or tokens.shape[:-1] not in ((), (1,)):
        raise InputError(f"{wanted}, but it is {found}{list(tokens.shape)}.")
    return list(conversion.to_array(tokens, "int64", "The prompt").ravel().tolist())


def _stop_tokens(stop: Any) -> set[int]:
    """None is no token: that is what a tokenizer has for one that it lacks."""
    given = conversion.unwrap(stop, "stop")[0].tolist() if hasattr(stop, "__array__") else stop
    tokens = list(given) if _is_listed(given) else [given]
    try:
        return {operator.index(token) for token in tokens if token is not None}
    except TypeError:
        raise InputError(f"stop must be a token id, or a list of them, not {stop!r}.") from None


def _is_listed(value: Any) -> bool:
    is_text = isinstance(value, str | bytes | bytearray | Mapping)
    return isinstance(value, Iterable) and not is_text and not hasattr(value, "__array__")
