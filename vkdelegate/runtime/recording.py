"""An executable tied to actual memory, as command buffers that can run any number of times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from struct import Struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.errors import InputError
from vkdelegate.format.executable import (
    FLAG_PITCH,
    OVERFLOW,
    BufferKind,
    BufferSpec,
    Executable,
    Port,
)
from vkdelegate.threads import copy_into
from vkdelegate.vk.commands import Commands
from vkdelegate.vk.device import Device
from vkdelegate.vk.host_pages import HostPages
from vkdelegate.vk.memory import Allocation

_COUNT = Struct("<q")


class Overflow(InputError):
    """A finite value became infinite because it was stored as float16."""


class Recording:
    """`memory_of` gives the allocation of each buffer but the flags, which are the recording's own.

    With `timed`, each dispatch runs alone.
    """

    def __init__(
        self,
        device: Device,
        executable: Executable,
        memory_of: Callable[[int, BufferSpec], Allocation | HostPages],
        timed: bool = False,
    ) -> None:
        self._context = device.context
        self._flags = _Flags(device, executable) if executable.overflows else None
        memory = [
            self._flags.memory
            if self._flags and buffer.kind is BufferKind.FLAGS
            else memory_of(number, buffer)
            for number, buffer in enumerate(executable.buffers)
        ]
        pipelines = device.pipelines.get(executable.pipelines)
        self._commands = []
        for stages in executable.submissions:
            commands = Commands(device)
            alone = [[each] for stage in stages for each in stage] if timed else stages
            commands.dispatch(alone, pipelines, memory, timed)
            self._commands.append(commands.finish())
        self._submissions = [commands.submission for commands in self._commands]

        # Pages that are lent are coherent, and the caller gets them as they are.
        mapped = {
            number: each
            for number, (buffer, each) in enumerate(zip(executable.buffers, memory))
            if buffer.kind in (BufferKind.HOST, BufferKind.RESULT) and isinstance(each, Allocation)
        }
        shared = [*mapped.values(), *([self._flags.memory] if self._flags else [])]
        self._incoherent = [each.span for each in shared if not each.block.coherent]

        def array(port: Port | float) -> NDArray[Any] | None:
            if not isinstance(port, Port) or port.buffer not in mapped:
                return None
            return elements_at(port, mapped[port.buffer].bytes)

        inputs = enumerate(map(array, executable.inputs))
        self._inputs = [(at, each) for at, each in inputs if each is not None]
        self.outputs = list(map(array, executable.outputs))  # valid until the next run
        host = [each for n, each in mapped.items() if executable.buffers[n].kind is BufferKind.HOST]
        self._host = host[0].bytes if host else None

    def run(self, inputs: Sequence[Any] = ()) -> None:
        if self._context.troubled:  # an interrupted call may still be reading the inputs
            self._context.recover()
        for at, array in self._inputs:
            copy_into(array, inputs[at])
        flags = self._flags
        if flags is not None:
            flags.arm()
        for span in self._incoherent:
            span.flush()
        self._context.execute(self._submissions)
        for span in self._incoherent:
            span.invalidate()
        if flags is not None:
            flags.check()

    def true_shape(self, port: Port) -> tuple[int, ...]:
        """That of an output in the last run."""
        shape, host = list(port.shape), self._host
        for dim, offset in port.counts:
            assert host is not None
            shape[dim] = min(max(_COUNT.unpack_from(host.data, offset)[0], 0), shape[dim])
        return tuple(shape)

    def seconds(self) -> list[float]:
        """How long each dispatch took in the last run of a timed recording."""
        return [time for commands in self._commands for time in commands.stage_seconds()]


def elements_at(port: Port, buffer: NDArray[np.uint8]) -> NDArray[Any]:
    data = buffer[port.offset : port.offset + port.dtype.byte_size(prod(port.shape))]
    return data.view(port.dtype.numpy).reshape(port.shape)


class _Flags:
    """They are cleared only after a call that failed or was interrupted."""

    def __init__(self, device: Device, executable: Executable) -> None:
        self._faults, self._overflows = executable.faults, executable.overflows
        self.memory = device.memory.allocate(executable.bytes_of(BufferKind.FLAGS), host=True)
        self._words = self.memory.bytes.view(np.uint32)[:: FLAG_PITCH // 4]
        self._zeros, self._is_clear = bytes(self._words.nbytes), False

    def arm(self) -> None:
        if not self._is_clear:
            self._words[:] = 0
        self._is_clear = False

    def check(self) -> None:
        self._is_clear = self._words.tobytes() == self._zeros
        if not self._is_clear:
            first = np.flatnonzero(self._words)[0]
            if self._words[first] == OVERFLOW:
                raise Overflow(f"The call failed: {self._overflows[first]}.")
            raise InputError(f"The call failed: {self._faults[self._words[first] - 1]}.")
