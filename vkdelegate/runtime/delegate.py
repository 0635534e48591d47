"""Runs one plain graph: plans it for each set of input shapes, records it, and replays that."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

import numpy as np

from vkdelegate.compiler.bounds import check_shapes
from vkdelegate.compiler.lowering import Lowered, Lowering
from vkdelegate.compiler.nodes import DispatchNode
from vkdelegate.errors import InputError, closed_error
from vkdelegate.format.graph import Extent, Graph, Role, Value
from vkdelegate.ir.tensor import Place, Storage, Tensor
from vkdelegate.runtime.device_tensor import DeviceTensor
from vkdelegate.runtime.plan import Plan, Recording
from vkdelegate.runtime.weights import Weights
from vkdelegate.threads import copy_into, copy_of
from vkdelegate.vk.memory import Allocation

_MOST_PLANS = 128
_MOST_RECORDINGS = 8  # for each plan; they differ in where the caller's device tensors lie
# Growing makes every plan record again, so a small model does it in one go.
_LEAST_GROWN_ARENA_BYTES, _LEAST_GROWN_HOST_BYTES = 8 << 20, 2 << 20


class Timing(NamedTuple):
    node: DispatchNode
    seconds: float


class _Shaped(NamedTuple):
    """Stands for an array in planning."""

    shape: tuple[int, ...]


class Delegate:
    """Inputs are arrays of exactly the declared types, device tensors, and numbers."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        self.graph, self._weights = graph, weights
        resident = {
            index: weights.tensor(value)
            for index, value in enumerate(graph.values)
            if value.role in (Role.CONSTANT, Role.STATE)
        }
        self._lowering = Lowering(graph, resident, weights.device.features)
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        # Calls take turns, so all plans share this memory.
        self._arenas: list[Allocation] = []
        self._host: Allocation | None = None
        self._context = weights.device.context
        self._closed = False

    def run(self, inputs: Sequence[Any], on_device: bool = False) -> list[Any]:
        with self._weights.lock:
            if self._weights.calls is not None:
                kept = [each.copy() if isinstance(each, np.ndarray) else each for each in inputs]
                self._weights.calls.append((self, kept))
            plan = self.plan(inputs, on_device)
            if plan.caller_storages:
                return self._run_borrowing(plan, inputs)
            recording = plan.recordings.get(()) or self._record(plan, (), [])
            self._execute(plan, recording, inputs)
            return [
                plan.outputs[at] if array is None else copy_of(array)
                for at, array in enumerate(recording.outputs)
            ]

    def prepare(self) -> None:
        """If only one set of input shapes is possible, does all that a first call would do."""
        declared = [self.graph.values[index] for index in self.graph.inputs]
        inputs = []
        for value in declared:
            shape = [size for size in value.shape if not isinstance(size, Extent)]
            if value.role is Role.SCALAR or len(shape) != len(value.shape):
                return
            inputs.append(_Shaped(tuple(shape)))
        with self._weights.lock:
            self._record(self.plan(inputs), (), [])

    def plan(self, inputs: Sequence[Any], on_device: bool = False) -> Plan:
        key = (
            on_device,
            *[each.shape if type(each) is np.ndarray else self._describe(each) for each in inputs],
        )
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = self._make_plan(inputs, on_device)
            if len(self._plans) > _MOST_PLANS:
                self._plans.popitem(last=False)
        self._plans.move_to_end(key)
        return plan

    def profile(
        self, inputs: Sequence[Any], on_device: bool = False, repeats: int = 20
    ) -> list[Timing]:
        """Each dispatch's median time when it runs alone. State advances with every repeat."""
        with self._weights.lock:
            plan = self.plan(inputs, on_device)
            borrowed, _ = self._borrow(plan, inputs)
            recording = plan.record(*self._make_room(plan), borrowed, timed=True)
            runs = []
            for _ in range(repeats):
                self._execute(plan, recording, inputs)
                runs.append(
                    [time for commands in recording.commands for time in commands.wave_seconds()]
                )
            nodes = plan.graph.nodes
            return [
                Timing(node, float(time))
                for node, time in zip(nodes, np.median(runs, axis=0), strict=True)
            ]

    def close(self) -> None:
        with self._weights.lock:
            self._closed = True
            self._give_up_room()
            self._plans.clear()

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, DeviceTensor):
            if value._device is not self._weights.device:
                raise InputError(
                    f"A device tensor is on {value._device.name}, not on this model's device, or "
                    "was made before that was lost. Make it again with this model's to_device()."
                )
            return "device", value.shape, value._dtype
        # 0.0 and -0.0 are equal, as are 1 and True.
        return value.shape if isinstance(value, np.ndarray | _Shaped) else repr(value)

    def _make_plan(self, inputs: Sequence[Any], on_device: bool) -> Plan:
        if self._closed:
            raise closed_error()
        declared = [self.graph.values[index] for index in self.graph.inputs]
        if len(inputs) != len(declared):
            raise InputError(
                f"The model takes {len(declared)} inputs, but was given {len(inputs)}."
            )
        lowered = [
            _placeholder(value, given) for value, given in zip(declared, inputs, strict=True)
        ]
        shapes = [each.shape if isinstance(each, Tensor) else () for each in lowered]
        sizes = check_shapes(self.graph, shapes)
        return Plan(self._lowering, self._weights, lowered, sizes, on_device)

    def _make_room(self, plan: Plan) -> tuple[list[Allocation], Allocation]:
        """The arenas and the host memory, grown to what this plan needs."""
        needed, held = plan.graph.memory.arenas, [arena.size for arena in self._arenas]
        sizes = [max(pair) for pair in zip_longest(needed, held, fillvalue=0)]
        if self._host is not None and self._host.size >= plan.host_bytes and sizes == held:
            return self._arenas, self._host
        host_bytes = plan.host_bytes
        if self._host is not None:
            host_bytes = max(host_bytes, self._host.size, _LEAST_GROWN_HOST_BYTES)
            sizes = [max(size, _LEAST_GROWN_ARENA_BYTES) for size in sizes]
        self._give_up_room()  # first: the old and the new may not fit side by side
        memory = self._weights.device.memory
        arenas = memory.allocate_all(sizes, "The model's activations")
        try:
            self._host = memory.allocate(host_bytes, host=True)
            self._arenas = arenas
        except BaseException:
            self._host = None
            for arena in arenas:
                arena.free()
            raise
        return arenas, self._host

    def _give_up_room(self) -> None:
        for plan in self._plans.values():
            plan.recordings.clear()
        held, self._host, self._arenas = [self._host, *self._arenas], None, []
        for allocation in filter(None, held):
            allocation.free()

    def _record(self, plan: Plan, key: Hashable, borrowed: list[Allocation]) -> Recording:
        if len(plan.recordings) >= _MOST_RECORDINGS:
            del plan.recordings[next(iter(plan.recordings))]
        recording = plan.recordings[key] = plan.record(*self._make_room(plan), borrowed)
        return recording

    def _borrow(self, plan: Plan, inputs: Sequence[Any]) -> tuple[list[Allocation], list[Any]]:
        """The memory of a call's device tensors, and its results as far as they are such."""
        device, results = self._weights.device, list[Any](plan.outputs)
        for at, output in enumerate(plan.outputs):
            if isinstance(output, Tensor) and output.storage.place is Place.CALLER:
                memory = device.memory.allocate(output.storage.byte_size)
                results[at] = DeviceTensor(device, memory, output.shape, output.dtype)
        return [
            each._memory for each in (*inputs, *results) if isinstance(each, DeviceTensor)
        ], results

    def _run_borrowing(self, plan: Plan, inputs: Sequence[Any]) -> list[Any]:
        borrowed, results = self._borrow(plan, inputs)
        key = tuple([(memory.block, memory.offset) for memory in borrowed])
        recording = plan.recordings.get(key) or self._record(plan, key, borrowed)
        self._execute(plan, recording, inputs)
        return [
            results[at] if array is None else copy_of(array)
            for at, array in enumerate(recording.outputs)
        ]

    def _execute(self, plan: Plan, recording: Recording, inputs: Sequence[Any]) -> None:
        if self._context.troubled:  # an interrupted call may still be reading the inputs
            self._context.recover()
        for at, array in recording.inputs:
            copy_into(array, inputs[at])
        fault = recording.fault
        if fault is not None:
            fault[0] = 0
        recording.host.flush()
        self._context.execute(recording.submissions)
        recording.host.invalidate()
        if fault is not None and fault[0]:
            raise InputError(f"The call failed: {plan.faults[fault[0] - 1]}.")


def _placeholder(declared: Value, given: Any) -> Lowered:
    if declared.role is Role.SCALAR:
        if not isinstance(given, int | float):
            raise InputError(
                f"Input {declared.name!r} must be a number, not {type(given).__name__}."
            )
        return given
    if not isinstance(given, np.ndarray | DeviceTensor | _Shaped):
        raise InputError(f"Input {declared.name!r} must be a tensor, not {type(given).__name__}.")
    if isinstance(given, DeviceTensor) and given._dtype is not declared.dtype:
        raise InputError(
            f"Input {declared.name!r} is {given._dtype}, but the model takes {declared.dtype}."
        )
    place = Place.CALLER if isinstance(given, DeviceTensor) else Place.HOST
    return Tensor(Storage(declared.dtype, prod(given.shape), place), declared.dtype, given.shape)
