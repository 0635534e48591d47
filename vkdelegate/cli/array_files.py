"""Reads and writes the files that people keep arrays in."""

from __future__ import annotations

import json
import math
import os
import secrets
import stat
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vkdelegate.api.signature import TensorInput
from vkdelegate.errors import Error, InputError
from vkdelegate.format.pte import storage_type
from vkdelegate.runtime.conversion import Array, to_numpy

_SAFETENSORS_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, EOFError, OverflowError, RuntimeError),
    *(SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array in a .npy file, or the named ones in a .npz or .safetensors file."""
    with _reading(path):
        if path.suffix.lower() == ".safetensors":
            return _parse_safetensors(path.read_bytes())
        with path.open("rb") as file:
            if not file.peek(6).startswith((b"\x93NUMPY", b"PK")):
                raise InputError(
                    f"{path} is not a NumPy file. Give inputs as .npy, .npz, .safetensors or .bin."
                )
            contents = np.load(file, allow_pickle=False)
            if isinstance(contents, np.ndarray):
                return contents
            arrays = {name: a for name, a in contents.items() if isinstance(a, np.ndarray)}
    if not arrays:
        raise InputError(
            f"{path} is an archive with no NumPy arrays. If torch.save wrote it, use numpy.save."
        )
    return arrays


def read_raw(path: Path, spec: TensorInput) -> Array:
    """Little-endian, row-major elements of the input's own type. One size may follow from them."""
    with _reading(path):
        data = path.read_bytes()
    dtype = storage_type(spec.dtype)
    shape = [low if low == high else -1 for low, high in spec.bounds]
    if shape.count(-1) > 1:
        raise InputError(
            f"{path} has no shape, and input {spec.name!r}, {spec.describe()}, has several dynamic "
            "sizes. Give it as .npy."
        )
    try:
        elements = np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype).reshape(shape)
    except ValueError:
        unit = abs(math.prod(shape)) * dtype.itemsize
        raise InputError(
            f"Input {spec.name!r} is {spec.describe()}, which takes "
            f"{'a multiple of ' if -1 in shape else ''}{unit} bytes, but {path} has {len(data)}."
        ) from None
    return to_numpy(elements, spec.dtype)


def check_output_path(path: Path, count: int) -> None:
    """Refuses, before any work is done, a path that `write_arrays` would."""
    if path.suffix.lower() not in (".npy", ".npz"):
        raise Error(f"Cannot write {path}: give an output path that ends in .npz or .npy.")
    if path.suffix.lower() == ".npy" and count != 1:
        raise Error(f"A .npy file holds one array, but the model returns {count}. Use .npz.")
    destination(path)


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    if path.suffix.lower() == ".npy":
        (array,) = arrays.values()
        write_whole(path, lambda file: np.save(file, array))
    else:
        write_whole(path, lambda file: _save_npz(file, arrays))


def _save_npz(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    # `np.savez` takes names as keywords, so it fails on an output called `file`.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def write_whole(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """The file appears complete or not at all, and a failure leaves an older one as it was."""
    with _writing(path):
        target = destination(path)
        partial = target.with_name(f".vkdelegate-{secrets.token_hex(4)}.partial")
        try:
            with partial.open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)


def destination(path: Path) -> Path:
    """Where its links lead. Renaming a file onto a pipe or a device would destroy that."""
    with _writing(path), suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise Error(f"Cannot write {path}: it is not a regular file.")
    target = path.resolve()
    if not target.parent.is_dir():
        raise Error(f"Cannot write {path}: the directory {target.parent} does not exist.")
    with _writing(path):
        tempfile.TemporaryFile(dir=target.parent).close()
    return target


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror or error}.") from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except _DAMAGE as error:
        raise InputError(
            f"{path} is damaged or holds no plain arrays ({type(error).__name__}: {error}). "
            "Save it again."
        ) from None


def _parse_safetensors(data: bytes) -> dict[str, Array]:
    """The layout is a 64-bit length, a JSON index of that length, and then the elements."""
    start = 8 + int.from_bytes(data[:8], "little")
    index: dict[str, Any] = json.loads(data[8:start])
    index.pop("__metadata__", None)
    arrays = {}
    for name, entry in index.items():
        if (dtype := _SAFETENSORS_TYPES.get(entry["dtype"])) is None:
            raise InputError(f"The array {name!r} is {entry['dtype']}, which no input can be.")
        begin, end = entry["data_offsets"]
        stored = storage_type(dtype)
        elements = np.frombuffer(memoryview(data)[start:][begin:end], stored.newbyteorder("<"))
        arrays[name] = to_numpy(elements.astype(stored).reshape(entry["shape"]), dtype)
    return arrays
