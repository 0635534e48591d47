"""The C interface of `backend.cpp`, and ExecuTorch's values as Python's."""

from __future__ import annotations

import ctypes
import math
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from vkdelegate.errors import FormatError, InputError, UnsupportedError
from vkdelegate.format import pte
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Role, Value
from vkdelegate.runtime.conversion import Array, with_plain_bools

Init = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_void_p, c_void_p, c_size_t, c_void_p)
Execute = ctypes.CFUNCTYPE(c_bool, c_void_p, POINTER(c_void_p), c_size_t)
Destroy = ctypes.CFUNCTYPE(None, c_void_p)
_Receive = ctypes.CFUNCTYPE(None, c_void_p, c_size_t)
PYTHON_IS_RUNNING = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, c_void_p)


class Callbacks(ctypes.Structure):
    _fields_ = (
        ("init", Init),
        ("execute", Execute),
        ("destroy", Destroy),
        ("is_running", c_void_p),
    )


class _Kind(IntEnum):
    OTHER = 0
    TENSOR = 1
    INT = 2
    DOUBLE = 3
    BOOL = 4


class _Argument(ctypes.Structure):
    _fields_ = (
        ("kind", c_int32),
        ("scalar_type", c_int32),
        ("rank", c_int64),
        ("sizes", POINTER(c_int32)),
        ("dim_order", POINTER(c_uint8)),
        ("data", c_void_p),
        ("integer", c_int64),
        ("real", ctypes.c_double),
    )


class Library:
    def __init__(self, path: Path) -> None:
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise UnsupportedError(
                f"The bridge to ExecuTorch's runtime did not load ({error}). "
                f"Delete {path} to have it built again."
            ) from None

        def declare(name: str, result: Any, *arguments: Any) -> Any:
            return ctypes.CFUNCTYPE(result, *arguments)((f"vkdelegate_{name}", library))

        self.connect = declare("connect", None, POINTER(Callbacks))
        self.register = declare("register", c_bool, c_char_p)
        self._read = declare("read", None, c_void_p, c_char_p, _Receive)
        self._get = declare("get", None, c_void_p, POINTER(_Argument))
        self._set = declare("set", c_bool, c_void_p, POINTER(_Argument))

    def named_data(self, store: int | None, key: str) -> memoryview:
        """A copy of a weight's bytes: ExecuTorch may free its own while we still need them."""
        found: list[bytes] = []
        self._read(store, key.encode(), _Receive(lambda *span: found.append(copy_bytes(*span))))
        if not found:
            raise FormatError(
                f"The weight {key!r} is not in the program. Pass its .ptd file as `data_path`."
            )
        return memoryview(found[0])

    def load(self, evalue: int, declared: Value) -> Any:
        """A scalar, or a tensor's elements, which last until the call ends."""
        argument = self._describe(evalue, declared)
        if argument.kind == _Kind.TENSOR:
            return with_plain_bools(_view(argument, declared))
        if argument.kind == _Kind.DOUBLE:
            return argument.real
        return bool(argument.integer) if argument.kind == _Kind.BOOL else argument.integer

    def store(self, evalue: int, declared: Value, result: Any) -> None:
        argument = self._describe(evalue, declared)
        if argument.kind != _Kind.TENSOR:
            real = argument.kind == _Kind.DOUBLE
            argument.integer, argument.real = (0, result) if real else (int(result), 0.0)
            self._set(evalue, argument)
            return
        argument.rank, argument.sizes = result.ndim, (c_int32 * result.ndim)(*result.shape)
        if not self._set(evalue, argument):
            raise InputError(
                f"ExecuTorch planned no room for a result of shape {list(result.shape)}. "
                "Export the model with a larger `max` in its `dynamic_shapes`."
            )
        _view(self._describe(evalue, declared), declared)[...] = result

    def _describe(self, evalue: int, declared: Value) -> _Argument:
        argument = _Argument()
        self._get(evalue, argument)
        if declared.role is Role.SCALAR:
            fits = argument.kind not in (_Kind.OTHER, _Kind.TENSOR)
        else:
            dtype = pte.SCALAR_TYPES.get(argument.scalar_type)
            # Files of ExecuTorch's Vulkan backend do not tell int32 from int64.
            is_narrower = (dtype, declared.dtype) == ("int32", DType.INT64)
            fits = argument.kind == _Kind.TENSOR and (dtype == str(declared.dtype) or is_narrower)
        if not fits:
            raise FormatError(
                f"The program passes its delegate the wrong type for {declared.name!r}. "
                "Export it again."
            )
        return argument


def copy_bytes(address: int | None, size: int) -> bytes:
    return bytes(_memory(address, size))


def _memory(address: int | None, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address) if address else bytearray()


def _view(tensor: _Argument, declared: Value) -> Array:
    shape, dim_order = tensor.sizes[: tensor.rank], tensor.dim_order[: tensor.rank]
    dtype = pte.storage_type(pte.SCALAR_TYPES[tensor.scalar_type])
    size = dtype.itemsize * math.prod(shape)
    if size and not tensor.data:
        raise InputError(f"ExecuTorch has no memory for {declared.name!r}. Set it, or plan it.")
    elements = np.frombuffer(_memory(tensor.data, size), dtype)
    return pte.arrange(elements, shape, dim_order)
