"""Moves bytes between the host and device memory through a staging buffer of bounded size."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from vkdelegate.errors import OutOfMemoryError
from vkdelegate.vk.commands import Commands
from vkdelegate.vk.device import Device
from vkdelegate.vk.memory import Allocation

_STAGING_BYTES = 8 << 20


def upload(
    device: Device,
    transfers: Sequence[tuple[NDArray[np.uint8] | None, Allocation]],
    on_progress: Callable[[int], object] | None = None,
) -> None:
    """Fills each allocation with its bytes, or with zeros where there are none."""
    if not transfers:
        return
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
