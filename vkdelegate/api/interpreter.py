"""Runs a method that holds only our delegates and write-backs, with no help from ExecuTorch."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from vkdelegate.errors import FormatError, OutOfMemoryError
from vkdelegate.format import pte
from vkdelegate.format.graph import Graph
from vkdelegate.importer.wire import BACKEND_IDS
from vkdelegate.runtime.device_tensor import DeviceTensor

if TYPE_CHECKING:
    from vkdelegate.runtime.delegate import Delegate


@dataclass(frozen=True)
class Action:
    """A delegate call or, without a delegate, a copy from its input to its output."""

    delegate: Delegate | None
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    shape: tuple[int, ...] | None = None  # makes the copy a view of this shape


def foreign_operators(method: pte.Method) -> list[str]:
    """What in `method` only ExecuTorch's runtime can run."""
    return sorted(set(foreign_calls(method)))


def foreign_calls(method: pte.Method) -> Iterator[str]:
    for call in method.instructions:
        if isinstance(call, pte.DelegateCall):
            if call.backend not in BACKEND_IDS:
                yield f"the {call.backend} delegate"
        elif not _is_write_back(method, call):
            yield call.operator


def _is_write_back(method: pte.Method, call: pte.KernelCall) -> bool:
    if call.operator != "aten::copy_" or len(call.args) != 4 or call.args[0] != call.args[3]:
        return False
    target, source = (method.values[index] for index in call.args[:2])
    return (
        isinstance(target, pte.Tensor)
        and isinstance(source, pte.Tensor)
        and (target.dtype, target.shape) == (source.dtype, source.shape)
    )


class Interpreter:
    """`buffers` holds the mutable buffers that export left outside the delegates.

    All of a file's methods share it, and emptying it resets them.
    """

    def __init__(
        self,
        method: pte.Method,
        graphs: Mapping[int, Graph],
        delegates: Mapping[int, Delegate],
        named_data: Mapping[str, memoryview],
        buffers: dict[Hashable, Any],
    ) -> None:
        self._inputs, self._outputs, self._buffers = method.inputs, method.outputs, buffers
        calls = []
        for position, call in enumerate(method.instructions):
            if position in graphs:
                count = len(graphs[position].inputs)
                calls.append(Action(delegates[position], call.args[:count], call.args[count:]))
            else:
                calls.append(Action(None, call.args[1:2], call.args[:1]))
        written = {action.outputs[0] for action in calls if action.delegate is None}
        self.actions = list(_actions_and_views(method, calls, written))

        self._initial = {
            index: _initial_value(method.values[index], named_data, is_buffer=index in written)
            for index in self._read_before_written()
        }
        # A buffer that the file names is one buffer for every method.
        self._buffer_keys = {
            index: value.name or (method.name, index)
            for index in (written | set(self._initial)) - set(method.inputs)
            if isinstance(value := method.values[index], pte.Tensor) and value.arena is not None
        }
        self._results = {i for action in self.actions if action.delegate for i in action.outputs}

    def _read_before_written(self) -> set[int]:
        known, needed = set(self._inputs), set()
        for action in self.actions:
            needed |= set(action.inputs) - known
            known.update(action.outputs)
        return needed | (set(self._outputs) - known)

    def run(self, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        """The method's outputs. No array among them shares memory with anything else."""
        slots = self._initial.copy()
        for index, key in self._buffer_keys.items():
            if key in self._buffers:
                slots[index] = self._buffers[key]
        slots.update(zip(self._inputs, inputs))
        for action in self.actions:
            arguments = [slots[index] for index in action.inputs]
            if action.delegate is not None:
                slots.update(zip(action.outputs, action.delegate.run(arguments, on_device)))
                continue
            target = action.outputs[0]
            if action.shape is not None:
                slots[target] = _view(arguments[0], action.shape)
                continue
            slots[target] = _copy(arguments[0])
            if target in self._buffer_keys:
                self._buffers[self._buffer_keys[target]] = slots[target]
        outputs, unclaimed = [], self._results.copy()
        for index in self._outputs:
            outputs.append(slots[index] if index in unclaimed else _copy(slots[index]))
            unclaimed.discard(index)
        return outputs


def _actions_and_views(
    method: pte.Method, calls: list[Action], written: set[int]
) -> Iterator[Action]:
    tensors = {i: value for i, value in enumerate(method.values) if isinstance(value, pte.Tensor)}
    buffers = {
        (value.arena, value.offset): index
        for index, value in reversed(tensors.items())
        if value.arena is not None
        and all(value.shape)
        and (index in written or value.name or value.data)
    }
    addresses = pte.Addresses(method)
    addresses.fill([*buffers.values(), *method.inputs])
    for action in (*calls, None):
        for index in action.inputs if action else method.outputs:
            if (base := addresses.base_of(index)) is not None:
                if tensors[index].dtype != tensors[base].dtype:
                    raise _damaged("it views a tensor as one of another type")
                yield Action(None, (base,), (index,), tensors[index].shape)
        if action:
            yield action
            addresses.fill(action.outputs)


def _view(base: Any, shape: tuple[int, ...]) -> Any:
    if math.prod(base.shape) != math.prod(shape):
        raise _damaged(f"it views a tensor of shape {list(base.shape)} as {list(shape)}")
    if isinstance(base, DeviceTensor):
        return DeviceTensor(base._device, base._memory, shape, base._dtype)
    return base.reshape(shape)


def _damaged(cause: str) -> FormatError:
    return FormatError(f"The file is damaged: {cause}. Copy or export it again.")


def _copy(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value  # the rest is immutable


def _initial_value(value: pte.Value, named_data: Mapping[str, memoryview], is_buffer: bool) -> Any:
    if not isinstance(value, pte.Tensor):
        return value
    dtype, count = pte.storage_type(value.dtype), math.prod(value.shape)
    data = named_data[value.name] if value.external else value.data
    if data is None and count and not (is_buffer or value.name):
        raise _damaged(f"it reads a tensor of shape {list(value.shape)} that nothing has made")
    if data is not None and len(data) != count * dtype.itemsize:
        raise FormatError(
            f"The data for {value.name!r} does not fit its shape {list(value.shape)}. "
            "Use the .ptd file that was exported with this model."
        )
    try:
        # A copy is aligned, and does not change if the file does.
        elements = np.zeros(count, dtype) if data is None else np.frombuffer(data, dtype).copy()
        return pte.arrange(elements, value.shape, value.dim_order)
    except (MemoryError, ValueError, OverflowError):
        raise OutOfMemoryError(
            f"The host has no room for the model's tensor of shape {list(value.shape)}."
        ) from None
