"""The weights and the state of one loaded file, which all its methods share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from vkdelegate.compiler.compiler import Compiler
from vkdelegate.errors import FormatError, missing_weight_error
from vkdelegate.format.executable import BufferKind, BufferSpec, Executable
from vkdelegate.format.generator import GENERATOR_NAME, choose_seed, generator_bytes
from vkdelegate.format.target import Target
from vkdelegate.runtime.progress import Progress
from vkdelegate.runtime.recording import Recording
from vkdelegate.vk import staging
from vkdelegate.vk.device import Device
from vkdelegate.vk.memory import Allocation

_PREPACK_BATCH_BYTES = 256 << 20  # bounds the memory held twice, as stored and as packed


class SharedWeights(WeakValueDictionary[tuple[Device, str], Allocation]):
    """Lets files hold equal weights once. It trusts their keys, so it is for our own exports."""


class Weights:
    """A weight reaches the device when it is first needed, and only in the layout that is."""

    def __init__(
        self,
        device: Device,
        named_data: Mapping[str, memoryview],
        target: Target | None = None,
        shared: SharedWeights | None = None,
        seed: int | None = None,
        *,
        shares_weights: bool = False,
    ) -> None:
        self._seed = choose_seed(seed)
        self.device, self.named_data = device, named_data
        self.compiler = Compiler(
            target or device.target, named_data, shares_weights or shared is not None
        )
        self.lock = threading.RLock()  # held for each call, since methods share state
        self.changes = 0  # rises whenever a method or a reset may have changed the state
        self.resident: dict[str, Allocation] = {}
        self.watcher: Callable[[Any, list[Any]], None] | None = None  # told of each delegate call
        self._state: list[BufferSpec] = []
        self._shared = shared

    def require(self, executable: Executable) -> None:
        """Puts its weights and its state on the device, unless they are there already."""
        missing = []
        for buffer in executable.buffers:
            if buffer.name and buffer.name not in self.resident:
                if self._shared and (found := self._shared.get((self.device, buffer.name))):
                    self.resident[buffer.name] = found
                else:
                    missing.append(buffer)
        if not missing:
            return
        with _Loading(self, executable, missing) as loading, ExitStack() as undo:
            self.resident |= loading.make(missing, undo)
            undo.pop_all()
        for buffer in missing:
            if buffer.kind is BufferKind.STATE:
                self._state.append(buffer)
            elif self._shared is not None:
                self._shared[self.device, buffer.name] = self.resident[buffer.name]

    def contents(self, buffer: BufferSpec) -> NDArray[np.uint8] | None:
        """What a buffer starts as. None stands for zeros."""
        if buffer.name == GENERATOR_NAME:
            return np.frombuffer(generator_bytes(self._seed), np.uint8)
        if not buffer.data_key:
            return None
        if buffer.data_key not in self.named_data:
            raise missing_weight_error(buffer.data_key)
        data = np.frombuffer(self.named_data[buffer.data_key], np.uint8)
        if len(data) > buffer.size:
            raise FormatError(f"The file is damaged: the weight {buffer.data_key!r} is too long.")
        return data

    def reset_state(self) -> None:
        with self.lock:
            self.changes += 1
            state = [(self.contents(each), self.resident[each.name]) for each in self._state]
            staging.upload(self.device, state)

    def close(self) -> None:
        with self.lock:
            own = self.resident if self._shared is None else [each.name for each in self._state]
            for name in own:  # a shared weight goes once its last holder lets go
                self.resident[name].free()
            self.resident, self._state, self.named_data = {}, [], {}
            self.compiler.held.forget_data()


class _Loading(Progress):
    """Fills the buffers that one executable lacks."""

    def __init__(self, weights: Weights, executable: Executable, missing: list[BufferSpec]) -> None:
        self._weights, self._device = weights, weights.device
        self._prepacks = {_result(each).name: each for each in executable.prepacks}
        needed = set(missing)
        for prepack in reversed(executable.prepacks):
            if _result(prepack) in needed:
                needed.update(
                    each for each in _sources(prepack) if each.name not in weights.resident
                )
        total = sum(buffer.size for buffer in needed if buffer.data_key)
        super().__init__("Loading weights", total, "MiB", 1 << 20)

    def make(self, buffers: list[BufferSpec], held: ExitStack) -> dict[str, Allocation]:
        """Closing `held` frees the results."""
        memory = self._allocate([buffer.size for buffer in buffers], "The model's weights", held)
        made = {buffer.name: allocation for buffer, allocation in zip(buffers, memory)}
        plain = [buffer for buffer in buffers if buffer.kind is not BufferKind.PACKED]
        transfers = [(self._weights.contents(buffer), made[buffer.name]) for buffer in plain]
        staging.upload(self._device, transfers, self.advance)

        done = {buffer.name: made[buffer.name] for buffer in plain}
        prepacks = [prepack for name, prepack in self._prepacks.items() if name in made]
        batch: list[Executable] = []
        size = 0
        for prepack in prepacks:
            batch.append(prepack)
            result = _result(prepack)
            size += max(result.size, sum(source.size for source in _sources(prepack)))
            done[result.name] = made[result.name]
            if size >= _PREPACK_BATCH_BYTES or prepack is prepacks[-1]:
                self._prepack(batch, self._weights.resident | done)
                batch, size = [], 0
        return made

    def _prepack(self, batch: list[Executable], present: dict[str, Allocation]) -> None:
        sources = dict.fromkeys(source for prepack in batch for source in _sources(prepack))
        self._device.pipelines.get(each for prepack in batch for each in prepack.pipelines)
        with ExitStack() as held:
            present |= self.make([each for each in sources if each.name not in present], held)
            for prepack in batch:
                self._run(prepack, present)

    def _run(self, prepack: Executable, present: dict[str, Allocation]) -> None:
        with ExitStack() as held:

            def memory_of(_: int, buffer: BufferSpec) -> Allocation:
                if buffer.name:
                    return present[buffer.name]
                return self._allocate([buffer.size], "Weights that are being packed", held)[0]

            Recording(self._device, prepack, memory_of).run()

    def _allocate(self, sizes: list[int], purpose: str, held: ExitStack) -> list[Allocation]:
        allocations = self._device.memory.allocate_all(sizes, purpose)
        for allocation in allocations:
            held.callback(allocation.free)
        return allocations


def _result(prepack: Executable) -> BufferSpec:
    port: Any = prepack.outputs[0]
    result: BufferSpec = prepack.buffers[port.buffer]
    return result


def _sources(prepack: Executable) -> Iterable[BufferSpec]:
    return [each for each in prepack.buffers if each.name and each != _result(prepack)]
