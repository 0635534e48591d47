"""libvkdelegate through ctypes, as native/include/vkdelegate.h declares it."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vkdelegate.format.pte import SCALAR_TYPES, storage_type

FORMAT, INPUT, UNSUPPORTED = 1, 2, 3  # among the statuses
_MAX_RANK = 16
_CODES = {storage_type(name): code for code, name in SCALAR_TYPES.items() if name != "uint16"}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("dtype", c_int32),
        ("rank", c_uint32),
        ("shape", c_int64 * _MAX_RANK),
        ("data", c_void_p),
        ("bytes", c_size_t),
    )

    @classmethod
    def of(cls, array: NDArray[Any]) -> Tensor:
        return cls(_CODES[array.dtype], array.ndim, array.shape, array.ctypes.data, array.nbytes)

    def numpy(self) -> NDArray[Any]:
        elements = ctypes.string_at(self.data, self.bytes)
        dtype = storage_type(SCALAR_TYPES[self.dtype])
        return np.frombuffer(elements, dtype).reshape(self.shape[: self.rank])


class _Options(ctypes.Structure):
    _fields_ = (("device", c_char_p), ("target", c_char_p), ("cache_folder", c_char_p))


class _Info(ctypes.Structure):
    _fields_ = (("device", c_char_p), ("target", c_char_p))  # and more, which is not read


class NativeError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Library:
    def __init__(self, path: Path) -> None:
        self.c = c = ctypes.CDLL(os.fspath(path))
        c.vkd_open.argtypes = c_char_p, c_void_p, c_size_t, c_void_p, c_void_p
        c.vkd_run.argtypes = c_void_p, c_char_p, c_void_p, c_size_t, c_void_p
        c.vkd_result.argtypes, c.vkd_result.restype = (c_void_p, c_size_t), POINTER(Tensor)
        c.vkd_info.restype, c.vkd_last_error.restype = POINTER(_Info), c_char_p

    def check(self, status: int) -> None:
        if status:
            raise NativeError(status, self.c.vkd_last_error().decode())

    def describe(self) -> str:
        """The device's report, as `native=` takes it."""
        text = c_char_p()
        self.check(self.c.vkd_describe_device(None, byref(text)))
        return text.value.decode()

    def open(self, path: Path, *data: Path, target: str | None = None) -> Model:
        handle, paths = c_void_p(), (c_char_p * len(data))(*map(os.fsencode, data))
        options = byref(_Options(target=target and target.encode()))
        self.check(self.c.vkd_open(os.fsencode(path), paths, len(data), options, byref(handle)))
        return Model(self, handle)


class Model:
    def __init__(self, library: Library, handle: c_void_p) -> None:
        self._library, self._handle, self._results = library, handle, c_void_p()
        self.target = library.c.vkd_info(handle).contents.target.decode()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self._library.c.vkd_free_results(self._results)
        self._library.c.vkd_close(self._handle)

    def bind(self, method: str, *inputs: ArrayLike) -> Callable[[], None]:
        """A function that only makes this call, and so can be timed."""
        arrays = [np.asarray(each, order="C") for each in inputs]
        tensors = (Tensor * len(arrays))(*map(Tensor.of, arrays))
        tensors.arrays = arrays  # keeps them alive
        arguments = self._handle, method.encode(), tensors, len(arrays), byref(self._results)
        return lambda: self._library.check(self._library.c.vkd_run(*arguments))

    def run(self, method: str, *inputs: ArrayLike) -> list[NDArray[Any]]:
        self.bind(method, *inputs)()
        outputs = []
        while result := self._library.c.vkd_result(self._results, len(outputs)):
            outputs.append(result.contents.numpy())
        return outputs

    def reset_state(self) -> None:
        self._library.check(self._library.c.vkd_reset_state(self._handle))

    def seed(self, seed: int) -> None:
        self._library.check(self._library.c.vkd_seed(self._handle, ctypes.c_uint64(seed)))
