"""Replays executables. They take turns, and so share one set of arenas and one host buffer."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from vkdelegate.format.executable import BufferKind, BufferSpec, Dispatch, Executable, Port
from vkdelegate.runtime.device_tensor import DeviceTensor
from vkdelegate.runtime.lender import Lender
from vkdelegate.runtime.recording import Recording, elements_at
from vkdelegate.runtime.weights import Weights
from vkdelegate.threads import copy_of
from vkdelegate.vk.host_pages import HostPages
from vkdelegate.vk.memory import Allocation

_MOST_RECORDINGS = 8  # for each plan; they differ in where the caller's device tensors lie
# Growing makes every plan record again, so a small model does it in one go.
_LEAST_GROWN_ARENA_BYTES, _LEAST_GROWN_HOST_BYTES = 4 << 20, 2 << 20

_Borrowed = dict[int, Allocation | HostPages]  # by the number of its buffer


class Timing(NamedTuple):
    dispatch: Dispatch
    seconds: float


class Plan:
    """An executable with its recordings."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.recordings: dict[Hashable, Recording] = {}
        kinds = [buffer.kind for buffer in executable.buffers]
        self.large_results = kinds.count(BufferKind.RESULT)
        self.borrows = BufferKind.CALLER in kinds or self.large_results > 0
        self.device_inputs = [
            (port.buffer, at)
            for at, port in enumerate(executable.inputs)
            if type(port) is Port and kinds[port.buffer] is BufferKind.CALLER
        ]
        self.is_cut = any(type(p) is Port and (p.counts or p.is_number) for p in executable.outputs)


class Player:
    """Inputs are arrays of exactly the ports' types and shapes, device tensors, and numbers."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._device = weights, weights.device
        self._recorded: WeakSet[Plan] = WeakSet()
        self._arenas: list[Allocation] = []
        self._host: Allocation | None = None
        self._lender = Lender(self._device)

    def run(self, plan: Plan, inputs: Sequence[Any]) -> list[Any]:
        if plan.borrows:
            borrowed, results = self._borrow(plan, inputs)
            recording = self._find_recording(plan, borrowed)
        else:
            results = plan.executable.outputs
            recording = plan.recordings.get(()) or self._find_recording(plan, {})
        recording.run(inputs)
        if plan.is_cut:
            each = zip(plan.executable.outputs, results, recording.outputs)
            return [_true_result(recording, *output) for output in each]
        return [
            results[at] if array is None else copy_of(array)
            for at, array in enumerate(recording.outputs)
        ]

    def prepare(self, plan: Plan) -> None:
        """Does all that a first call with arrays would do before it runs."""
        self._find_recording(plan, self._borrow(plan, ())[0])

    def profile(self, plan: Plan, inputs: Sequence[Any], repeats: int) -> list[Timing]:
        """Each dispatch's median time when it runs alone. State advances with every repeat."""
        executable, (borrowed, _) = plan.executable, self._borrow(plan, inputs)
        recording, runs = self._recording(executable, borrowed, timed=True), []
        for _ in range(repeats):
            recording.run(inputs)
            runs.append(recording.seconds())
        timings: list[Timing] = []
        for dispatch, seconds in zip(executable.dispatches, np.median(runs, axis=0), strict=True):
            if any(dispatch.base):  # a later slice of the same grid
                dispatch, earlier = timings.pop()
                seconds += earlier
            timings.append(Timing(dispatch, float(seconds)))
        return timings

    def close(self) -> None:
        self._give_up_room()
        self._lender.close()

    def _give_up_room(self) -> None:
        for plan in self._recorded:
            plan.recordings.clear()
        held, self._host, self._arenas = [self._host, *self._arenas], None, []
        for allocation in filter(None, held):
            allocation.free()

    def _borrow(self, plan: Plan, inputs: Sequence[Any]) -> tuple[_Borrowed, list[Any]]:
        """The memory that is this call's own, and its results as far as they lie there for good."""
        executable = plan.executable
        borrowed: _Borrowed = {number: inputs[at]._memory for number, at in plan.device_inputs}
        results: list[Any] = [*executable.outputs]
        for at, port in enumerate(executable.outputs):
            if type(port) is not Port:
                continue
            kind, size, _, _ = executable.buffers[port.buffer]
            if kind is BufferKind.CALLER:
                memory = borrowed[port.buffer] = self._device.memory.allocate(size)
                results[at] = DeviceTensor(self._device, memory, port.shape, port.dtype)
            elif kind is BufferKind.RESULT and (
                loan := self._lender.lend(size, plan.large_results)
            ):
                borrowed[port.buffer], results[at] = loan[0], elements_at(port, loan[1])
            elif kind is BufferKind.RESULT:
                borrowed[port.buffer] = self._device.memory.allocate(size, host=True)
        return borrowed, results

    def _find_recording(self, plan: Plan, borrowed: _Borrowed) -> Recording:
        key = tuple([(getattr(each, "block", each), each.offset) for each in borrowed.values()])
        if key not in plan.recordings:
            if len(plan.recordings) >= _MOST_RECORDINGS:
                del plan.recordings[next(iter(plan.recordings))]
            plan.recordings[key] = self._recording(plan.executable, borrowed)
            self._recorded.add(plan)
        return plan.recordings[key]

    def _recording(
        self, executable: Executable, borrowed: _Borrowed, timed: bool = False
    ) -> Recording:
        host, arenas = self._make_room(executable), iter(self._arenas)
        self._weights.require(executable)

        def memory_of(number: int, buffer: BufferSpec) -> Allocation | HostPages:
            if buffer.name:
                return self._weights.resident[buffer.name]
            if buffer.kind is BufferKind.ARENA:
                return next(arenas)
            return host if buffer.kind is BufferKind.HOST else borrowed[number]

        return Recording(self._device, executable, memory_of, timed)

    def _make_room(self, executable: Executable) -> Allocation:
        """Grows the arenas and the host buffer to what this executable needs."""
        needed = [buffer.size for buffer in executable.buffers if buffer.kind is BufferKind.ARENA]
        held, host_bytes = (
            [arena.size for arena in self._arenas],
            executable.bytes_of(BufferKind.HOST),
        )
        sizes = [max(pair) for pair in zip_longest(needed, held, fillvalue=0)]
        if self._host is not None:
            if self._host.size >= host_bytes and sizes == held:
                return self._host
            host_bytes = max(host_bytes, self._host.size, _LEAST_GROWN_HOST_BYTES)
            sizes = [max(size, _LEAST_GROWN_ARENA_BYTES) for size in sizes]
        self._give_up_room()  # first: the old and the new may not fit side by side
        self._arenas = self._device.memory.allocate_all(sizes, "The model's activations")
        try:
            self._host = self._device.memory.allocate(host_bytes, host=True)
        except BaseException:
            self._give_up_room()
            raise
        return self._host


def _true_result(recording: Recording, port: Port | float, own: Any, mapped: Any) -> Any:
    """`own` is the result as far as it lies in the call's own memory, if `mapped` is None."""
    if not isinstance(port, Port):
        return port
    if port.is_number:
        return mapped.item()
    shape = recording.true_shape(port)
    if type(own) is DeviceTensor:
        return DeviceTensor(own._device, own._memory, shape, port.dtype)
    elements = (own if mapped is None else mapped).reshape(-1)[: prod(shape)].reshape(shape)
    return elements if mapped is None else copy_of(elements)
