"""Moves bytes to and from device memory: in place if it is unified, or else through staging."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkdelegate.errors import OutOfMemoryError
from vkdelegate.threads import copy_into
from vkdelegate.vk.commands import Commands
from vkdelegate.vk.device import Device
from vkdelegate.vk.memory import Allocation

_STAGING_BYTES = 8 << 20

_Transfers: TypeAlias = "Sequence[tuple[NDArray[np.uint8] | None, Allocation]]"
_Listener: TypeAlias = "Callable[[int], object] | None"  # told how many more bytes have arrived


def upload(device: Device, transfers: _Transfers, on_progress: _Listener = None) -> None:
    """Fills each allocation with its bytes, or with zeros where there are none."""
    device.check()  # an interrupted call may still be using the memory
    staged = []
    for data, target in transfers:
        if target.block.is_writable:
            _write(data, target, on_progress)
        else:
            staged.append((data, target))
    if staged:
        _stage(device, staged, on_progress)


def _write(data: NDArray[np.uint8] | None, target: Allocation, on_progress: _Listener) -> None:
    if data is None:
        target.bytes[:] = 0
    else:
        for start in range(0, len(data), _STAGING_BYTES):  # in pieces, for Ctrl-C and the bar
            piece = data[start : start + _STAGING_BYTES]
            copy_into(target.bytes[start : start + len(piece)], piece)
            if on_progress:
                on_progress(len(piece))
    target.flush()


def _stage(device: Device, transfers: _Transfers, on_progress: _Listener) -> None:
    total = sum(len(data) for data, _ in transfers if data is not None)
    staging = device.memory.allocate(min(total, _STAGING_BYTES), host=True)
    commands, used = Commands(device), 0

    def send() -> None:
        staging.flush()
        commands.finish().run()
        commands.close()
        if on_progress:
            on_progress(used)

    for data, target in transfers:
        if data is None:
            commands.fill(target)
            continue
        done = 0
        while done < len(data):
            if used == staging.size:
                send()
                commands, used = Commands(device), 0
            size = min(len(data) - done, staging.size - used)
            staging.bytes[used : used + size] = data[done : done + size]
            commands.copy(staging, used, target, done, size)
            used, done = used + size, done + size
    send()


def download(device: Device, source: Allocation, size: int) -> NDArray[np.uint8]:
    try:
        result = np.empty(size, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(f"The host has no room for a tensor of {size >> 20} MiB.") from None
    if source.block.is_readable:
        device.check()
        source.invalidate()
        copy_into(result, source.bytes[:size])
        return result
    staging = device.memory.allocate(min(size, _STAGING_BYTES), host=True)
    for start in range(0, size, staging.size):
        piece = min(size - start, staging.size)
        commands = Commands(device)
        commands.copy(source, start, staging, 0, piece)
        commands.finish().run()
        commands.close()
        staging.invalidate()
        result[start : start + piece] = staging.bytes[:piece]
    return result
