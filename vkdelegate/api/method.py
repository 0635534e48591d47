"""One loaded method: from the caller's values to a runner, and from its results back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from vkdelegate.api import in_place
from vkdelegate.api.interpreter import Interpreter
from vkdelegate.api.signature import Signature, TensorInput
from vkdelegate.errors import InputError, closed_error, only_our_errors
from vkdelegate.format import pte
from vkdelegate.format.dtypes import DType
from vkdelegate.format.tree import Kind
from vkdelegate.runtime import conversion
from vkdelegate.runtime.device_tensor import DeviceTensor, upload

if TYPE_CHECKING:
    from vkdelegate.runtime.delegate import Delegate
    from vkdelegate.runtime.weights import Weights
    from vkdelegate.vk.device import Device

_ARRAY = np.ndarray
_DEVICE_TYPES = {str(dtype): dtype for dtype in DType if dtype.bits >= 8 and not dtype.is_double}
_NARROWER = {"float64": "float32", "complex128": "complex64"}


class Runner(Protocol):
    def run(self, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        """All of a method's outputs, from inputs of exactly the right types."""


@dataclass(frozen=True, slots=True)
class _Shortcut:
    """For a method that is one delegate call: the way for inputs that need no conversion."""

    delegate: Delegate
    dtypes: list[tuple[np.dtype[Any], DType | None]]
    arguments: Callable[[Sequence[Any]], Sequence[Any]]
    output: Callable[[list[Any]], Any]


class LoadedMethod:
    """`writes` says whether a call may change the state."""

    def __init__(
        self, plan: pte.Method, signature: Signature, runner: Runner, weights: Weights, writes: bool
    ) -> None:
        self.signature = signature
        self._runner: Runner | None = runner
        self._device, self._context = weights.device, weights.device.context
        self._weights, self._lock, self._writes = weights, weights.lock, writes
        self._shortcut = _find_shortcut(plan, signature, runner)

    def close(self) -> None:
        self._runner = self._shortcut = None

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        shortcut = self._shortcut
        try:
            given = self.signature.bind(args, kwargs)
            if shortcut is not None and not self._context.troubled:
                on_device = False
                for value, (host_type, device_type) in zip(given, shortcut.dtypes):
                    if type(value) is DeviceTensor and value._dtype is device_type:
                        on_device = True
                    elif type(value) is not _ARRAY or value.dtype is not host_type:
                        break
                else:
                    with self._lock:
                        if self._runner is None:  # closed by another thread, just now
                            raise closed_error()
                        self._weights.changes += self._writes
                        results = shortcut.delegate.run(shortcut.arguments(given), on_device)
                    return shortcut.output(results)
            return self.signature.output_tree.build(iter(self.run(given)))
        except Exception:
            with only_our_errors("running the model"):  # entered late, since that takes time
                raise

    def run(self, given: Sequence[Any]) -> list[Any]:
        """One result for each of the signature's outputs, from one value for each input."""
        self._device.check()  # before the lock, which a forked child may find held for good
        signature = self.signature
        inputs = [spec.convert(value) for spec, value in zip(signature.inputs, given)]
        signature.check_sizes(inputs)
        if signature.mutated:
            in_place.check_separate(signature, given)
        on_device = DeviceTensor in map(type, inputs)
        as_torch = any(map(conversion.is_torch, given))
        with self._lock:
            if self._runner is None:
                raise closed_error()
            self._weights.changes += self._writes
            results = self._runner.run(inputs, on_device)
        in_place.write_back(signature, given, results)
        return [
            self._deliver(result, output.dtype, on_device, as_torch)
            for output, result in zip(signature.outputs, results[len(signature.mutated) :])
        ]

    def _deliver(self, result: Any, dtype: str | None, on_device: bool, as_torch: bool) -> Any:
        if dtype is None:
            return result
        if on_device and dtype in _DEVICE_TYPES:
            is_there = isinstance(result, DeviceTensor)
            return result if is_there else upload(self._device, result, _DEVICE_TYPES[dtype])
        wrap = conversion.to_torch if as_torch else conversion.to_numpy
        return wrap(conversion.on_host(result), dtype)


def to_device(device: Device, value: Any) -> DeviceTensor:
    if isinstance(value, DeviceTensor):
        return value
    _, found = conversion.unwrap(value, "The value")
    dtype = _NARROWER.get(found, found)
    if dtype not in _DEVICE_TYPES:
        raise InputError(f"A device holds {', '.join(_DEVICE_TYPES)}, but not {found}. Convert it.")
    return upload(device, conversion.to_array(value, dtype, "The value"), _DEVICE_TYPES[dtype])


def _find_shortcut(plan: pte.Method, signature: Signature, runner: Runner) -> _Shortcut | None:
    if not (isinstance(runner, Interpreter) and len(runner.actions) == 1):
        return None
    (action,) = runner.actions
    dtypes = [spec.dtype for spec in signature.inputs if isinstance(spec, TensorInput)]
    is_direct = (
        len(dtypes) == len(plan.inputs)
        and sorted(action.inputs) == sorted(plan.inputs)  # so the delegate checks every shape
        and sorted(action.outputs) == sorted(plan.outputs)
        and not signature.mutated
        and "bfloat16" not in dtypes + [output.dtype for output in signature.outputs]
        and not any(output.dtype in _NARROWER for output in signature.outputs)  # never on a device
    )
    if action.delegate is None or not is_direct:
        return None
    argument_order = [plan.inputs.index(index) for index in action.inputs]
    result_order = [action.outputs.index(index) for index in plan.outputs]
    reordered: Any = itemgetter(*argument_order) if len(argument_order) > 1 else tuple
    tree = signature.output_tree

    def with_bools(given: Sequence[Any]) -> list[Any]:
        return [conversion.with_plain_bools(given[at]) for at in argument_order]

    def output(results: list[Any]) -> Any:
        return tree.build(map(results.__getitem__, result_order))

    return _Shortcut(
        action.delegate,
        [(pte.storage_type(dtype), _DEVICE_TYPES.get(dtype)) for dtype in dtypes],
        with_bools if "bool" in dtypes else reordered,
        itemgetter(0) if tree.kind is Kind.LEAF else output,
    )
