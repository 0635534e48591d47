"""Generates tokens with a program that `export_causal_lm` or `export_seq2seq_lm` made."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from numpy.typing import ArrayLike

from vkdelegate.api import media
from vkdelegate.api.conversations import Answer, conversations_of
from vkdelegate.api.encoding import encoder_call, expect
from vkdelegate.api.model import Model
from vkdelegate.errors import InputError, only_our_errors
from vkdelegate.kernels.sampler import Settings
from vkdelegate.runtime import conversion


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
    """Yields the tokens that follow `prompt`.

    What the model's cache still holds of the prompt is not read again. A model serves as many
    answers at a time as it has `conversations`, and those that are in progress share each step.
    As in transformers, the penalty comes first, and then temperature, top_k, top_p and min_p.

    Args:
        model: A loaded program from `export_causal_lm` or `export_seq2seq_lm`.
        prompt: Token ids, of shape [n] or [1, n]. After an encoder, the decoder's first tokens.
        max_tokens: The most tokens to yield.
        inputs: What the model reads before the prompt, by transformers' names, such as an
            encoder's `input_ids` or `input_features`, or the `pixel_values` of the pictures that
            the prompt has placeholders for.
        stop: The tokens that end the answer. They are not yielded.
        temperature: 0 takes the likeliest token. More samples.
        top_k: Samples among this many likeliest tokens, and any that tie with the last. 0 is all.
        top_p: Samples among the fewest likeliest tokens whose probabilities add up to this.
        min_p: Leaves out the tokens whose probability is below this share of the highest.
        repetition_penalty: Divides the positive logits of the tokens in the prompt and the answer
            so far, and multiplies their negative ones.
        seed: Makes sampling repeatable.
    """
    conversations = conversations_of(model)
    tokens, stops = _prompt_tokens(prompt), _stop_tokens(stop)
    if not isinstance(max_tokens, Integral) or max_tokens < 0:
        raise InputError(f"max_tokens must be an integer of at least 0, not {max_tokens!r}.")
    settings = checked_settings(temperature, top_k, top_p, min_p, repetition_penalty, seed)
    if not isinstance(inputs, Mapping | None):
        raise InputError(f"inputs must be a dict of arrays by name, not a {type(inputs).__name__}.")
    given = {name: value for name, value in (inputs or {}).items() if value is not None}
    identity = object() if given else None  # an encoder's short prompt is not worth keeping
    if media.FILE in model.files:
        begin, identity = media.media_call(model, given, tokens, conversations.context)
    else:
        most = min(int(max_tokens), conversations.context + 1)
        begin = _beginning(model, given, len(tokens), most)
    longest = len(tokens) + int(max_tokens)
    answer = Answer(tokens, longest, stops, settings, seed, begin, identity)
    return conversations.stream(model, answer)


def _beginning(
    model: Model, inputs: Mapping[str, Any], length: int, max_tokens: int
) -> Callable[[], None]:
    """What comes before a prompt of this length."""
    encode = encoder_call(model, inputs)

    def begin() -> None:
        if encode:
            encode()
        expect(model, length, length + max_tokens)

    return begin


def checked_settings(
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
) -> Settings:
    penalty = repetition_penalty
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
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise InputError(f"seed must be an integer of at least 0, not {seed!r}.")
    return Settings(float(temperature), int(top_k), float(top_p), float(min_p), float(penalty))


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
