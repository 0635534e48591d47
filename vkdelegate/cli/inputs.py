"""From the command line's words to a loaded method and a value for each of its inputs."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vkdelegate.api.model import Model, open_model
from vkdelegate.api.model_file import ModelFile
from vkdelegate.api.signature import ScalarInput, Signature, TensorInput
from vkdelegate.cli import array_files
from vkdelegate.errors import InputError
from vkdelegate.format.pte import storage_type


def add_arguments(parser: argparse.ArgumentParser, needs_model: bool = True) -> None:
    parser.add_argument("model", nargs=None if needs_model else "?", metavar="MODEL.pte")
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="[NAME=]INPUT",
        help="a .npy, .npz, .safetensors or raw .bin file, or a number (default: random inputs)",
    )
    parser.add_argument("--method", help="the method to run (default: forward)")
    parser.add_argument("--device", help="a device's index, or part of its name")
    parser.add_argument(
        "--data", action="append", default=[], metavar="FILE.ptd", help="a file of weights"
    )
    parser.add_argument(
        "--seed", type=_seed, default=0, help="for random inputs and the model's draws (default: 0)"
    )


def open_file(options: argparse.Namespace) -> ModelFile:
    data = options.data + [word for word in options.inputs if _is_weights(word)]
    return ModelFile(options.model, data)


def load_model(options: argparse.Namespace) -> Model:
    return open_model(open_file(options), options.device, options.method, seed=options.seed)


def input_words(options: argparse.Namespace) -> list[str]:
    return [word for word in options.inputs if not _is_weights(word)]


def choose_inputs(options: argparse.Namespace, signature: Signature) -> list[Any]:
    words = input_words(options)
    return read_inputs(signature, words) if words else random_inputs(signature, options.seed)


def positive(word: str) -> float:
    """An option's value."""
    if not 0 < float(word) < float("inf"):
        raise argparse.ArgumentTypeError("it must be a number above 0")
    return float(word)


def random_inputs(signature: Signature, seed: int) -> list[Any]:
    """Normal floats, and integers of 0 or 1, which suit masks and nearly any index."""
    generator = np.random.default_rng(seed)
    values: list[Any] = []
    for spec in signature.inputs:
        if isinstance(spec, ScalarInput):
            values.append(spec.example)
        elif "float" in spec.dtype:
            values.append(generator.standard_normal(spec.shape, dtype=np.float32))
        elif "complex" in spec.dtype:
            real, imaginary = generator.standard_normal((2, *spec.shape), dtype=np.float32)
            values.append(real + 1j * imaginary)
        else:
            values.append(generator.integers(0, 2, spec.shape).astype(storage_type(spec.dtype)))
    return values


def read_inputs(signature: Signature, words: Sequence[str]) -> list[Any]:
    """Named values go to their inputs, and the others fill the remaining ones in order."""
    by_name: dict[int, Any] = {}
    in_order: list[Any] = []
    for name, value in (entry for word in words for entry in _entries(word, signature)):
        if name is None:
            in_order.append(value)
        elif (position := _position(signature, name)) in by_name:
            raise _mismatch(signature, f"Input {name!r} is given twice.")
        else:
            by_name[position] = value

    remaining = [position for position in range(len(signature.inputs)) if position not in by_name]
    if len(in_order) != len(remaining):  # then those that export fixed are left out
        remaining = [p for p in remaining if not _is_fixed(signature.inputs[p])]
    if len(in_order) > len(remaining):
        raise _mismatch(signature, f"Got {len(by_name) + len(in_order)} inputs.")
    if missing := [signature.inputs[p].name for p in remaining[len(in_order) :]]:
        raise _mismatch(signature, f"No value is given for {', '.join(missing)}.")
    by_name.update(zip(remaining, in_order))
    return [_resolve(spec, by_name.get(p, _LEFT_OUT)) for p, spec in enumerate(signature.inputs)]


_LEFT_OUT = object()


def _entries(word: str, signature: Signature) -> list[tuple[str | None, Any]]:
    """The values in one word, with their names. A raw file is read once its input is known."""
    name: str | None = None
    if "=" in word and not os.path.exists(word):
        name, _, word = word.partition("=")
    if not os.path.exists(word):
        try:
            return [(name, json.loads({"None": "null"}.get(word, word.lower())))]
        except (ValueError, RecursionError):
            pass  # reading it as a file says what is wrong
    path = Path(word)
    if path.suffix.lower() in (".bin", ".raw"):
        return [(name, path)]
    contents = array_files.read_arrays(path)
    if not isinstance(contents, dict):
        return [(name, contents)]
    only = next(iter(contents.values())) if len(contents) == 1 else None
    if name is not None:
        if name not in contents and only is None:
            raise InputError(f"{path} has no array {name!r}, only {', '.join(contents)}.")
        return [(name, contents.get(name, only))]
    if only is not None and sum(not _is_fixed(spec) for spec in signature.inputs) == 1:
        return [(None, only)]  # there is nothing to confuse it with
    unnamed = [f"arr_{number}" for number in range(len(contents))]  # as `np.savez` calls them
    return [(None, contents[key]) for key in unnamed if key in contents] + [
        (key, array) for key, array in contents.items() if key not in unnamed
    ]


def _resolve(spec: TensorInput | ScalarInput, value: Any) -> Any:
    if isinstance(spec, TensorInput):
        return array_files.read_raw(value, spec) if isinstance(value, Path) else value
    return spec.example if value is _LEFT_OUT else value


def _position(signature: Signature, name: str) -> int:
    names = [spec.name for spec in signature.inputs]
    if name not in names:
        raise _mismatch(signature, f"The model has no input {name!r}.")
    return names.index(name)


def _mismatch(signature: Signature, cause: str) -> InputError:
    inputs = ", ".join(f"{spec.name}: {spec.describe()}" for spec in signature.inputs)
    return InputError(f"{cause} The model takes {inputs or 'no inputs'}.")


def _is_fixed(spec: TensorInput | ScalarInput) -> bool:
    return isinstance(spec, ScalarInput) and spec.fixed


def _is_weights(word: str) -> bool:
    return word.lower().endswith(".ptd")


def _seed(word: str) -> int:
    if not word.isdecimal():
        raise argparse.ArgumentTypeError("a seed is a whole number, 0 or more")
    return int(word)
