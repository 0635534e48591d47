"""Hands a decoder the pictures, or the videos or sounds, that placeholders in its prompt stand for.

`encode(places, ...)` reads one, and keeps its features as the embeddings of those positions.
`mark(...)` says which positions have such embeddings, and so forgets those of an earlier prompt.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from vkdelegate.api.model import Model
from vkdelegate.api.signature import TensorInput
from vkdelegate.errors import FormatError, InputError
from vkdelegate.runtime import conversion

FILE = "media.npz"
# A processor gives these too. They follow from the prompt.
OF_THE_TEXT = ("input_ids", "attention_mask", "mm_token_type_ids")

_Array = NDArray[Any]


@dataclass(frozen=True)
class Placement:
    """How the features of one picture enter a text."""

    token: int  # the placeholder, which the prompt holds once for each feature
    count: int  # of features
    # For a model whose positions have several axes: [axis, count + 1], how far each feature and
    # the token after them lie from where the picture starts. Else it has no rows.
    offsets: _Array
    fixed: dict[str, _Array]  # the inputs that give the picture's size, as they were at export

    def to_bytes(self) -> bytes:
        stream = io.BytesIO()
        np.savez_compressed(stream, self.token, self.count, self.offsets, **self.fixed)  # type: ignore[arg-type]
        return stream.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> Placement:
        try:
            arrays = dict(np.load(io.BytesIO(data)))
            token, count, offsets = (arrays.pop(f"arr_{number}") for number in range(3))
            return Placement(int(token), int(count), offsets, arrays)
        except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise FormatError(f"The file is damaged: its {FILE} cannot be read.") from error

    def places(self, tokens: list[int], pictures: int) -> _Array:
        """[picture, feature]: where each feature goes."""
        found = np.flatnonzero(np.array(tokens) == self.token)
        if len(found) != pictures * self.count:
            raise InputError(
                f"The prompt holds the placeholder {self.token} {len(found)} times, but `inputs` "
                f"give {pictures} x {self.count} features. The model's processor makes both."
            )
        places = found.reshape(pictures, self.count)
        if len(self.offsets) and (np.diff(places) != 1).any():
            raise InputError(f"The {self.count} placeholders of a picture must be side by side.")
        return places

    def marks(self, places: _Array, context: int) -> list[_Array]:
        """The arguments of `mark`."""
        is_feature = np.isin(np.arange(context), places)
        if not len(self.offsets):
            return [is_feature]
        positions = np.tile(np.arange(context), (len(self.offsets), 1))
        for first in places[:, 0]:
            start, end = positions[:, first, None].copy(), first + self.count
            positions[:, first:end] = start + self.offsets[:, :-1]
            positions[:, end:] += self.offsets[:, -1:] - self.count
        return [is_feature, positions]


def media_call(
    model: Model, inputs: Mapping[str, Any], tokens: list[int], context: int
) -> tuple[Callable[[], None], bytes]:
    """The call that gets the model ready for this prompt, and a digest of its pictures.

    The inputs are checked now.
    """
    placement, encode = Placement.from_bytes(model.files[FILE]), model.method("encode")
    given = {name: _array(name, each) for name, each in inputs.items()}
    _check_text(given, tokens)
    _, *wanted = (each for each in encode._method.signature.inputs if isinstance(each, TensorInput))
    given = {name: array for name, array in given.items() if name not in OF_THE_TEXT}
    pictures = _pictures(given, wanted, placement.fixed) if given else []
    places = placement.places(tokens, len(pictures))

    def begin() -> None:
        if len(tokens) <= context:  # a longer prompt is refused next
            for where, picture in zip(places, pictures, strict=True):
                encode(where, **picture)
            model.method("mark")(*placement.marks(places, context))

    arrays = [conversion.on_host(each) for picture in pictures for each in picture.values()]
    return begin, sha256(b"".join(each.tobytes() for each in arrays)).digest()


def _array(name: str, value: Any) -> _Array:
    return conversion.to_numpy(*conversion.unwrap(value, f"Input {name!r}"))


def _check_text(given: dict[str, _Array], tokens: list[int]) -> None:
    if "input_ids" in given and given["input_ids"].ravel().tolist() != tokens:
        raise InputError("The input_ids in `inputs` are not the prompt. Leave them out.")
    if "attention_mask" in given and not given["attention_mask"].all():
        raise InputError("The attention_mask in `inputs` hides tokens. Give a prompt unpadded.")


def _pictures(
    given: dict[str, _Array], wanted: list[TensorInput], fixed: dict[str, _Array]
) -> list[dict[str, Any]]:
    shapes = {each.name: each.shape for each in wanted} | {n: fixed[n].shape for n in fixed}
    if given.keys() != shapes.keys():
        raise InputError(
            f"This model's `inputs` must hold {list(shapes)} or nothing, not {list(given)}."
        )
    pieces = {name: _split(name, given[name], shape) for name, shape in shapes.items()}
    for name, exported in fixed.items():
        if not all(np.array_equal(piece, exported) for piece in pieces[name]):
            raise InputError(
                f"The model was exported for pictures whose {name} is {exported}, not "
                f"{given[name]}. Resize them, or export with such a picture as `inputs`."
            )
    if len({len(each) for each in pieces.values()}) > 1:
        raise InputError(f"{' and '.join(pieces)} disagree on the number of pictures.")
    converted = {each.name: list(map(each.convert, pieces[each.name])) for each in wanted}
    return [dict(zip(converted, each)) for each in zip(*converted.values())]


def _split(name: str, array: _Array, shape: tuple[Any, ...]) -> list[_Array]:
    """Processors join pictures along the first dimension, or along the one after the batch."""
    array = array[None] if array.ndim == len(shape) - 1 else array
    for axis in (0, 1) if len(shape) > 4 else (0,):
        count = array.shape[axis] // shape[axis] if array.ndim == len(shape) else 0
        if count and array.shape == (*shape[:axis], count * shape[axis], *shape[axis + 1 :]):
            return np.split(array, count, axis)
    raise InputError(
        f"{name} must have the shape {list(shape)} for each picture, as at export, "
        f"but has {list(array.shape)}."
    )
