"""An executable tied to actual memory, as command buffers that can run any number of times."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.errors import InputError
from vkdelegate.format.executable import BufferKind, Executable, Port
from vkdelegate.threads import copy_into
from vkdelegate.vk.commands import Commands
from vkdelegate.vk.device import Device
from vkdelegate.vk.memory import Allocation


class Recording:
    """`memory` has an allocation for each buffer. With `timed`, each dispatch runs alone."""

    def __init__(
        self,
        device: Device,
        executable: Executable,
        memory: Sequence[Allocation],
        timed: bool = False,
    ) -> None:
        self._context, self._faults = device.context, executable.faults
        pipelines = device.pipelines.get(executable.pipelines)
        self._commands = []
        for stages in executable.submissions:
            commands = Commands(device)
            alone = [[each] for stage in stages for each in stage] if timed else stages
            commands.dispatch(alone, pipelines, memory, timed)
            self._commands.append(commands.finish())
        self._submissions = [commands.submission for commands in self._commands]

        kinds = [buffer.kind for buffer in executable.buffers]
        self._host = memory[kinds.index(BufferKind.HOST)] if BufferKind.HOST in kinds else None

        def mapped(port: Port | float) -> NDArray[Any] | None:
            if not isinstance(port, Port) or kinds[port.buffer] is not BufferKind.HOST:
                return None
            data = memory[port.buffer].bytes[port.offset :][
                : port.dtype.byte_size(prod(port.shape))
            ]
            return data.view(port.dtype.numpy).reshape(port.shape)

        inputs = enumerate(map(mapped, executable.inputs))
        self._inputs = [(at, array) for at, array in inputs if array is not None]
        self.outputs = list(map(mapped, executable.outputs))  # valid until the next run
        self._flag = self._host.bytes[:4].view(np.uint32) if self._host and self._faults else None

    def run(self, inputs: Sequence[Any] = ()) -> None:
        if self._context.troubled:  # an interrupted call may still be reading the inputs
            self._context.recover()
        for at, array in self._inputs:
            copy_into(array, inputs[at])
        flag, host = self._flag, self._host
        if flag is not None:
            flag[0] = 0
        if host is not None:
            host.flush()
        self._context.execute(self._submissions)
        if host is not None:
            host.invalidate()
        if flag is not None and flag[0]:
            raise InputError(f"The call failed: {self._faults[flag[0] - 1]}.")

    def seconds(self) -> list[float]:
        """How long each dispatch took in the last run of a timed recording."""
        return [time for commands in self._commands for time in commands.stage_seconds()]
