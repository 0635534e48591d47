"""One loaded method: from the caller's values to a runner, and from its results back."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from vkdelegate.errors import Error, InputError
from vkdelegate.format import pte
from vkdelegate.format.dtypes import DType
from vkdelegate.runtime import conversion
from vkdelegate.runtime.interpreter import Interpreter
from vkdelegate.runtime.signature import Signature, TensorInput

if TYPE_CHECKING:
    from vkdelegate.runtime.delegate import Delegate
    from vkdelegate.runtime.device_tensor import DeviceTensor
    from vkdelegate.runtime.vk.device import Device

_DEVICE_TYPES = {str(dtype): dtype for dtype in DType if dtype.bits >= 8}


class Runner(Protocol):
    def run(self, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        """All of a method's outputs, from inputs of exactly the right types."""


@dataclass(frozen=True, slots=True)
class _Shortcut:
    """A method that is one delegate call, with its arguments and results in some order."""

    delegate: Delegate
    dtypes: list[np.dtype[Any]]
    argument_order: list[int]
    result_order: list[int]


class Method:
    """`lock` keeps calls whole. Methods that share state share it."""

    def __init__(
        self,
        plan: pte.Method,
        signature: Signature,
        runner: Runner,
        device: Device,
        lock: AbstractContextManager[Any],
    ) -> None:
        self.signature = signature
        self._runner: Runner | None = runner
        self._device = device
        self._lock = lock
        self._shortcut = _find_shortcut(plan, signature, runner)

    def close(self) -> None:
        self._runner = self._shortcut = None

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        shortcut = self._shortcut
        if shortcut is not None and not kwargs and len(args) == len(shortcut.dtypes):
            for arg, dtype in zip(args, shortcut.dtypes):
                if type(arg) is not np.ndarray or arg.dtype is not dtype:
                    break
            else:
                results = shortcut.delegate.run([args[i] for i in shortcut.argument_order])
                leaves = map(results.__getitem__, shortcut.result_order)
                return self.signature.output_tree.build(leaves)
        return self.signature.output_tree.build(iter(self.run(self.signature.bind(args, kwargs))))

    def run(self, given: Sequence[Any]) -> list[Any]:
        """One result for each of the signature's outputs, from one value for each input."""
        signature = self.signature
        inputs = [spec.convert(value) for spec, value in zip(signature.inputs, given)]
        on_device = any(map(conversion.is_on_device, inputs))
        as_torch = any(map(conversion.is_torch, given))
        with self._lock:
            if self._runner is None:
                raise closed_error()
            results = self._runner.run(inputs, on_device)
        for (position, dtype), result in zip(signature.mutated, results):
            conversion.write_back(given[position], conversion.on_host(result), dtype)
        return [
            self._deliver(result, output.dtype, on_device, as_torch)
            for output, result in zip(signature.outputs, results[len(signature.mutated) :])
        ]

    def _deliver(self, result: Any, dtype: str | None, on_device: bool, as_torch: bool) -> Any:
        if dtype is None:
            return result
        if on_device and dtype in _DEVICE_TYPES:
            is_there = conversion.is_on_device(result)
            return result if is_there else _upload(self._device, result, dtype)
        wrap = conversion.to_torch if as_torch else conversion.to_numpy
        return wrap(conversion.on_host(result), dtype)


def closed_error() -> Error:
    return Error("This model is closed. Load it again.")


def to_device(device: Device, value: Any) -> DeviceTensor:
    if conversion.is_on_device(value):
        return value
    _, found = conversion.unwrap(value, "The value")
    dtype = "float32" if found == "float64" else found
    if dtype not in _DEVICE_TYPES:
        raise InputError(f"A device holds {', '.join(_DEVICE_TYPES)}, but not {found}. Convert it.")
    return _upload(device, conversion.to_array(value, dtype, "The value"), dtype)


def _upload(device: Device, array: conversion.Array, dtype: str) -> DeviceTensor:
    from vkdelegate.runtime.device_tensor import upload

    return upload(device, array, _DEVICE_TYPES[dtype])


def _find_shortcut(plan: pte.Method, signature: Signature, runner: Runner) -> _Shortcut | None:
    if not (signature.is_flat and isinstance(runner, Interpreter) and len(runner.steps) == 1):
        return None
    (step,) = runner.steps
    dtypes = [spec.dtype for spec in signature.inputs if isinstance(spec, TensorInput)]
    is_direct = (
        len(dtypes) == len(plan.inputs)
        and set(step.inputs) == set(plan.inputs)  # so the delegate checks every shape
        and sorted(step.outputs) == sorted(plan.outputs)
        and not signature.mutated
        and "bfloat16" not in dtypes + [output.dtype for output in signature.outputs]
    )
    if step.delegate is None or not is_direct:
        return None
    return _Shortcut(
        step.delegate,
        [pte.storage_type(dtype) for dtype in dtypes],
        [plan.inputs.index(index) for index in step.inputs],
        [step.outputs.index(index) for index in plan.outputs],
    )
