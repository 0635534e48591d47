"""Runs an executable once, in memory that holds nothing from earlier runs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from vkdelegate.check.sketch import Array
from vkdelegate.format.executable import BufferKind, Executable
from vkdelegate.runtime.recording import Recording
from vkdelegate.runtime.weights import Weights
from vkdelegate.vk.commands import Commands

_NOT_A_NUMBER = 0xFFFFFFFF  # in every float type


def results_of(executable: Executable, weights: Weights, inputs: Sequence[Any]) -> list[Array]:
    """Otherwise a kernel that writes nothing would pass, on what a sound one has left there."""
    device, own = weights.device, {}
    weights.require(executable)
    with ExitStack() as held:
        commands = Commands(device)
        held.callback(commands.close)
        for number, buffer in enumerate(executable.buffers):
            if not buffer.name and buffer.kind is not BufferKind.FLAGS:
                own[number] = device.memory.allocate(
                    buffer.size, buffer.kind is not BufferKind.ARENA
                )
                held.callback(own[number].free)
                commands.fill(own[number], _NOT_A_NUMBER)
        commands.finish().run()
        recording = Recording(
            device, executable, lambda at, buffer: own.get(at) or weights.resident[buffer.name]
        )
        recording.run(inputs)
        return [each.copy() for each in recording.outputs if each is not None]
