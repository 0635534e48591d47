"""Replays executables. They take turns, and so share one set of arenas and one host buffer."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from vkdelegate.format.executable import BufferKind, BufferSpec, Dispatch, Executable, Port
from vkdelegate.runtime.device_tensor import DeviceTensor
from vkdelegate.runtime.recording import Recording
from vkdelegate.runtime.weights import Weights
from vkdelegate.threads import copy_of
from vkdelegate.vk.memory import Allocation

_MOST_RECORDINGS = 8  # for each plan; they differ in where the caller's device tensors lie
# Growing makes every plan record again, so a small model does it in one go.
_LEAST_GROWN_ARENA_BYTES, _LEAST_GROWN_HOST_BYTES = 4 << 20, 2 << 20


class Timing(NamedTuple):
    dispatch: Dispatch
    seconds: float


class Plan:
    """An executable with its recordings."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.recordings: dict[Hashable, Recording] = {}
        self.borrows = any(buffer.kind is BufferKind.CALLER for buffer in executable.buffers)


class Player:
    """Inputs are arrays of exactly the ports' types and shapes, device tensors, and numbers."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._device = weights, weights.device
        self._recorded: WeakSet[Plan] = WeakSet()
        self._arenas: list[Allocation] = []
        self._host: Allocation | None = None

    def run(self, plan: Plan, inputs: Sequence[Any]) -> list[Any]:
        if plan.borrows:
            borrowed, results = self._borrow(plan.executable, inputs)
            key = tuple([(memory.block, memory.offset) for memory in borrowed.values()])
            recording = plan.recordings.get(key) or self.record(plan, key, borrowed)
        else:
            results = plan.executable.outputs
            recording = plan.recordings.get(()) or self.record(plan, (), {})
        recording.run(inputs)
        return [
            results[at] if array is None else copy_of(array)
            for at, array in enumerate(recording.outputs)
        ]

    def record(self, plan: Plan, key: Hashable, borrowed: dict[int, Allocation]) -> Recording:
        if len(plan.recordings) >= _MOST_RECORDINGS:
            del plan.recordings[next(iter(plan.recordings))]
        recording = plan.recordings[key] = self._recording(plan.executable, borrowed)
        self._recorded.add(plan)
        return recording

    def profile(self, executable: Executable, inputs: Sequence[Any], repeats: int) -> list[Timing]:
        """Each dispatch's median time when it runs alone. State advances with every repeat."""
        borrowed, _ = self._borrow(executable, inputs)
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
        """Frees the memory and the recordings. A later call would make them again."""
        for plan in self._recorded:
            plan.recordings.clear()
        held, self._host, self._arenas = [self._host, *self._arenas], None, []
        for allocation in filter(None, held):
            allocation.free()

    def _borrow(
        self, executable: Executable, inputs: Sequence[Any]
    ) -> tuple[dict[int, Allocation], list[Any]]:
        """The memory of a call's device tensors, and its results as far as they are such."""
        borrowed, results = {}, list[Any](executable.outputs)
        for port, given in zip(executable.inputs, inputs):
            if type(given) is DeviceTensor and type(port) is Port:
                borrowed[port.buffer] = given._memory
        for at, port in enumerate(executable.outputs):
            if (
                type(port) is Port
                and (buffer := executable.buffers[port.buffer]).kind is BufferKind.CALLER
            ):
                memory = borrowed[port.buffer] = self._device.memory.allocate(buffer.size)
                results[at] = DeviceTensor(self._device, memory, port.shape, port.dtype)
        return borrowed, results

    def _recording(
        self, executable: Executable, borrowed: dict[int, Allocation], timed: bool = False
    ) -> Recording:
        host, arenas = self._make_room(executable), iter(self._arenas)
        self._weights.require(executable)

        def memory_of(number: int, buffer: BufferSpec) -> Allocation:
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
        self.close()  # first: the old and the new may not fit side by side
        self._arenas = self._device.memory.allocate_all(sizes, "The model's activations")
        try:
            self._host = self._device.memory.allocate(host_bytes, host=True)
        except BaseException:
            self.close()
            raise
        return self._host
