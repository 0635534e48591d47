"""Hands `generate`'s `inputs` to the method that reads them, once, before the prompt.

That is `encode`, or one whose name starts with `encode_`: a program has one for each set of inputs
that it can take. It leaves what it computes in the program's state.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from vkdelegate.api.model import Model
from vkdelegate.api.signature import TensorInput
from vkdelegate.errors import InputError
from vkdelegate.kernels.launch import power_of_two_above
from vkdelegate.runtime import conversion

TOKENS, MASK = "input_ids", "attention_mask"
WAVEFORM, FEATURES = "waveform", "input_features"
_SHORTEST_PADDED = 16


def encoder_call(model: Model, inputs: Mapping[str, Any]) -> Callable[[], object] | None:
    """The call that reads these inputs, which are checked now. None if the model takes none."""
    given = dict(inputs)
    methods = [model.method(name) for name in model.methods if name.split("_")[0] == "encode"]
    if not methods and not given:
        return None
    if FEATURES in model.methods:  # Whisper, which reads no mask
        given.pop(MASK, None)
        if given.keys() == {WAVEFORM}:
            given = {FEATURES: window_features(model, given[WAVEFORM])}
    for method in methods:
        wanted = _parameters(method)
        if wanted.keys() - {MASK} == given.keys() - {MASK}:
            return partial(method, **_arguments(wanted, given))
    choices = " or ".join(str(list(_parameters(method))) for method in methods) or "nothing"
    raise InputError(f"This model's `inputs` must hold {choices}, but they hold {list(given)}.")


def expect(model: Model, begin: int, end: int) -> None:
    """Says which positions the answer is to fill, if some tokens are forced or barred by those."""
    if "expect" in model.methods:
        model.method("expect")(np.array([begin, end], np.int64))


def window_features(model: Model, waveform: Any) -> Any:
    """Whisper's features of one window of sound, which is filled up with silence."""
    front_end = model.method(FEATURES)
    room = _parameters(front_end)[WAVEFORM].shape[1]
    samples = conversion.to_array(waveform, "float32", f"Input {WAVEFORM!r}")
    if samples.shape[:-1] not in ((), (1,)) or not 0 < samples.size <= room:
        raise InputError(
            f"Input {WAVEFORM!r} must be one channel of 1 to {room:,} samples, but has the shape "
            f"{list(samples.shape)}. `vkdelegate generate` takes a longer recording as a file."
        )
    return front_end(waveform=np.pad(samples.ravel(), (0, room - samples.size))[None])


def padded_lengths(longest: int) -> list[int]:
    """Every length that tokens are padded to."""
    return sorted(
        {_padded_length(1 << power, longest) for power in range(longest.bit_length() + 1)}
    )


def _padded_length(length: int, longest: int) -> int:
    return min(max(power_of_two_above(length), _SHORTEST_PADDED), longest)


def _parameters(method: Model) -> dict[str, TensorInput]:
    inputs = method._method.signature.inputs
    return {each.name: each for each in inputs if isinstance(each, TensorInput)}


def _arguments(wanted: Mapping[str, TensorInput], given: Mapping[str, Any]) -> dict[str, Any]:
    arrays = {name: _converted(wanted[name], given[name]) for name in wanted if name in given}
    if MASK in given.keys() - wanted.keys() and not conversion.unwrap(given[MASK], MASK)[0].all():
        raise InputError(f"This model takes no padding, but {MASK} has zeros. Leave those out.")
    if not {TOKENS, MASK} <= wanted.keys():
        return arrays
    tokens = conversion.on_host(arrays[TOKENS])
    mask = conversion.on_host(arrays.get(MASK, np.ones_like(tokens)))
    if mask.shape != tokens.shape or not mask.any() or not np.isin(mask, (0, 1)).all():
        raise InputError(
            f"{MASK} must have a 0 or a 1 for each of the {tokens.size} tokens, and at least one 1."
        )
    # Each new length is planned, which takes longer than reading the padding.
    padding = (0, 0), (0, _padded_length(tokens.size, wanted[TOKENS].bounds[1][1]) - tokens.size)
    return arrays | {TOKENS: np.pad(tokens, padding), MASK: np.pad(mask, padding)}


def _converted(wanted: TensorInput, value: Any) -> Any:
    """A tokenizer gives one sequence without a dimension for the batch."""
    if isinstance(value, list | tuple) or hasattr(value, "__array__"):
        array, dtype = conversion.unwrap(value, f"Input {wanted.name!r}")
        if array.ndim == len(wanted.shape) - 1 and wanted.bounds[0][0] <= 1:
            value = conversion.to_numpy(array, dtype)[None]
    return wanted.convert(value)
