"""libvkdelegate through ctypes, as native/include/vkdelegate.h declares it."""

import ctypes
import os
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p

import numpy as np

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
    def of(cls, array):
        return cls(_CODES[array.dtype], array.ndim, array.shape, array.ctypes.data, array.nbytes)

    def numpy(self):
        elements = ctypes.string_at(self.data, self.bytes)
        dtype = storage_type(SCALAR_TYPES[self.dtype])
        return np.frombuffer(elements, dtype).reshape(self.shape[: self.rank])


class _Options(ctypes.Structure):
    _fields_ = (("device", c_char_p), ("target", c_char_p), ("cache_folder", c_char_p))


class _Info(ctypes.Structure):
    _fields_ = (("device", c_char_p), ("target", c_char_p))  # and more, which no test reads


class NativeError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Library:
    def __init__(self, path):
        self.c = c = ctypes.CDLL(os.fspath(path))
        c.vkd_open.argtypes = c_char_p, c_void_p, c_size_t, c_void_p, c_void_p
        c.vkd_run.argtypes = c_void_p, c_char_p, c_void_p, c_size_t, c_void_p
        c.vkd_result.argtypes, c.vkd_result.restype = (c_void_p, c_size_t), POINTER(Tensor)
        c.vkd_info.restype, c.vkd_last_error.restype = POINTER(_Info), c_char_p

    def check(self, status):
        if status:
            raise NativeError(status, self.c.vkd_last_error().decode())

    def describe(self):
        """The device's report, as `native=` takes it."""
        text = c_char_p()
        self.check(self.c.vkd_describe_device(None, byref(text)))
        return text.value.decode()

    def open(self, path, *data, target=None):
        handle, paths = c_void_p(), (c_char_p * len(data))(*map(os.fsencode, data))
        options = byref(_Options(target=target and target.encode()))
        self.check(self.c.vkd_open(os.fsencode(path), paths, len(data), options, byref(handle)))
        return Model(self, handle)


class Model:
    def __init__(self, library, handle):
        self._library, self._handle, self._results = library, handle, c_void_p()
        self.target = library.c.vkd_info(handle).contents.target.decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._library.c.vkd_free_results(self._results)
        self._library.c.vkd_close(self._handle)

    def bind(self, method, *inputs):
        """A function that only makes this call, and so can be timed."""
        arrays = [np.asarray(each, order="C") for each in inputs]
        tensors = (Tensor * len(arrays))(*map(Tensor.of, arrays))
        tensors.arrays = arrays  # keeps them alive
        arguments = self._handle, method.encode(), tensors, len(arrays), byref(self._results)
        return lambda: self._library.check(self._library.c.vkd_run(*arguments))

    def run(self, method, *inputs):
        self.bind(method, *inputs)()
        outputs = []
        while result := self._library.c.vkd_result(self._results, len(outputs)):
            outputs.append(result.contents.numpy())
        return outputs

    def reset_state(self):
        self._library.check(self._library.c.vkd_reset_state(self._handle))

    def seed(self, seed):
        self._library.check(self._library.c.vkd_seed(self._handle, ctypes.c_uint64(seed)))
