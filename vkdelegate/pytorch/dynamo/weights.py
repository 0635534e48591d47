"""Tells whether a weight still is what the GPU was given."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Hashable
from weakref import WeakKeyDictionary

import torch

from vkdelegate.api.model import Model
from vkdelegate.runtime.device_tensor import DeviceTensor


class Snapshot:
    """A weight between two changes. Only this module keeps one, so a weak reference to it dies
    when the weight is freed or is found changed."""

    def __init__(self, stamp: Hashable | bytearray, *, is_first: bool) -> None:
        self.stamp, self.is_first = stamp, is_first
        self._copies: dict[object, DeviceTensor] = {}

    def on_device(self, weight: torch.Tensor, model: Model) -> DeviceTensor:
        device = model._loaded.device
        if device not in self._copies:
            self._copies[device] = model.to_device(weight)
        return self._copies[device]


# By storage, because `.data` can give a tensor another one, and torch refuses to swap a tensor that
# has a weak reference.
_snapshots: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Snapshot]] = WeakKeyDictionary()
_lock = threading.Lock()


def snapshot(weight: torch.Tensor, *, freeze: bool) -> Snapshot:
    """The same object for as long as the weight stays the same.

    Fused optimizers, `.data` and NumPy all write without a trace, so only the bytes can tell.
    """
    view = (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, freeze)
    stamp = _version(weight) if freeze else None
    now = _memory(weight) if stamp is None else stamp
    with _lock:
        known = _snapshots.setdefault(weight.untyped_storage(), {})
        last = known.get(view)
        if last is None or last.stamp != now:  # a bytearray compares with memcmp
            kept = bytearray(_memory(weight)) if stamp is None else stamp
            last = known[view] = Snapshot(kept, is_first=last is None)
        return last


def span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size()


def _memory(tensor: torch.Tensor) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * span(tensor)).from_address(tensor.data_ptr())


def _version(weight: torch.Tensor) -> int | None:
    """What is made in inference mode counts no writes. Of that, only parameters are trusted."""
    if weight.is_inference():
        return 0 if isinstance(weight, torch.nn.Parameter) else None
    return weight._version
