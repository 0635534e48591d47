"""Inputs that the model changes in place. It works on copies, which are then stored back."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from vkdelegate.api.signature import Signature, TensorInput
from vkdelegate.errors import InputError
from vkdelegate.runtime import conversion
from vkdelegate.runtime.conversion import Array
from vkdelegate.runtime.device_tensor import DeviceTensor


def check_separate(signature: Signature, given: Sequence[Any]) -> None:
    """A write to a copy would not show through another view of the same memory."""
    layouts = {
        position: _layout(value)
        for position, (spec, value) in enumerate(zip(signature.inputs, given))
        if isinstance(spec, TensorInput) and not isinstance(value, DeviceTensor)
    }
    for position, _ in signature.mutated:
        changed = f"Input {signature.inputs[position].name!r} is changed in place by the model"
        if _overlaps_itself(layouts[position]):
            raise InputError(
                f"{changed}, but some of its elements share memory, as after expand(). "
                "Pass a contiguous copy."
            )
        for other, layout in layouts.items():
            if other != position and np.shares_memory(layouts[position], layout):
                raise InputError(
                    f"{changed}, but shares memory with input {signature.inputs[other].name!r}. "
                    "Pass a copy of one, or take the view inside the model."
                )


def write_back(signature: Signature, given: Sequence[Any], results: Sequence[Any]) -> None:
    """Changes all of the inputs, or none."""
    writes = []
    for (position, dtype), result in zip(signature.mutated, results):
        target, what = given[position], f"Input {signature.inputs[position].name!r}"
        array, held = conversion.on_host(result), conversion.unwrap(target, what)[1]
        if held != dtype:
            array, lost = conversion.cast(conversion.to_numpy(array, dtype), held)
            if lost.size:
                raise InputError(
                    f"{what} is changed in place to {lost[0]}, which its type, {held}, cannot "
                    f"hold. No input was changed. Pass it as {dtype}."
                )
        writes.append((target, array, held))
    for target, array, held in writes:
        if conversion.is_torch(target):
            with sys.modules["torch"].inference_mode(target.is_inference()):
                target.detach().copy_(conversion.to_torch(array, held))
        else:
            np.copyto(target, conversion.to_numpy(array, held), casting="unsafe")


def _layout(value: Any) -> Array:
    """An array at the addresses of `value`. They may be a GPU's, so it must not be read."""
    if not conversion.is_torch(value):
        return np.asarray(value)
    if not value.numel():
        return np.empty(0)
    size = value.element_size()
    interface = {
        "data": (value.data_ptr(), True),
        "shape": tuple(value.shape),
        "strides": tuple(size * stride for stride in value.stride()),
        "typestr": f"|V{size}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlaps_itself(array: Array) -> bool:
    """Two elements that overlap differ first along some axis. Moved together, one comes first."""
    while array.ndim and not array.flags.forc:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False
