"""Tensors that stay on the GPU between calls."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from vkdelegate.errors import InputError, only_our_errors
from vkdelegate.format.dtypes import DType

if TYPE_CHECKING:
    from vkdelegate.vk.device import Device
    from vkdelegate.vk.memory import Allocation


class DeviceTensor:
    """An immutable tensor in GPU memory, which any model on the same device accepts.

    Make one with `Model.to_device`. A model that is given one returns its results as such.
    """

    __slots__ = ("_device", "_dtype", "_memory", "shape")

    def __init__(
        self, device: Device, memory: Allocation, shape: tuple[int, ...], dtype: DType
    ) -> None:
        self._device, self._memory, self.shape, self._dtype = device, memory, shape, dtype

    def __repr__(self) -> str:
        return (
            f"DeviceTensor(shape={self.shape}, dtype={self._dtype}, device={self._device.name!r})"
        )

    def __copy__(self) -> DeviceTensor:
        return self

    def __deepcopy__(self, memo: object) -> DeviceTensor:
        return self

    def __getstate__(self) -> NoReturn:
        raise InputError("A DeviceTensor cannot leave its process. Pickle its numpy() instead.")

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of what `numpy` returns. NumPy has no bfloat16, so that becomes float32."""
        return np.dtype(np.float32) if self._dtype is DType.BFLOAT16 else self._dtype.numpy

    @only_our_errors("copying a tensor to the host")
    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        array = self._elements()
        if self._dtype is DType.BFLOAT16:
            array = (array.astype(np.uint32) << 16).view(np.float32)
        return array

    def _elements(self) -> NDArray[Any]:
        """As they are stored."""
        from vkdelegate.vk import staging  # needs a Vulkan loader

        data = staging.download(self._device, self._memory, self._dtype.byte_size(prod(self.shape)))
        return data.view(self._dtype.numpy).reshape(self.shape)


def upload(device: Device, array: NDArray[Any], dtype: DType) -> DeviceTensor:
    from vkdelegate.vk import staging  # needs a Vulkan loader

    memory = device.memory.allocate(array.nbytes)
    staging.upload(device, [(np.ascontiguousarray(array).reshape(-1).view(np.uint8), memory)])
    return DeviceTensor(device, memory, array.shape, dtype)
