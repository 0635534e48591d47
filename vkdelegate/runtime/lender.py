"""Lends the caller the very memory that the device wrote a large result to, so that none is copied.

That memory is the process's own, so a result stays valid after the model is closed or the device is
lost. It is used again only once no array refers to it.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from vkdelegate.errors import DeviceError, DeviceLostError
from vkdelegate.vk.device import Device
from vkdelegate.vk.host_pages import HostPages

_LOANS_PER_RESULT = 3  # a loop holds its last result or two. Whoever keeps more gets copies.

_forks = 0


class Lender:
    def __init__(self, device: Device) -> None:
        self._context, self._is_possible = device.context, device.imports_pages
        self._loans: dict[HostPages, Callable[[], object]] = {}  # each with its array, if alive
        self._forks = _forks

    def lend(self, size: int, results: int) -> tuple[HostPages, NDArray[np.uint8]] | None:
        """Memory for one of a call's `results`, unless there is none to lend."""
        if self._forks != _forks:  # a write after a fork may move a page from under the device
            self.close()
        free = [pages for pages, array in self._loans.items() if array() is None]
        pages = next((each for each in free if size <= len(each.bytes) < 4 * size), None)
        if pages is None and self._is_possible:
            if free and len(self._loans) >= results * _LOANS_PER_RESULT:
                del self._loans[free[0]]
                free[0].close()
            if len(self._loans) < results * _LOANS_PER_RESULT:
                pages = self._import(size)
        if pages is None:
            return None
        array = np.frombuffer(pages.bytes.data, np.uint8)  # the base of every view made from it
        self._loans[pages] = weakref.ref(array)
        return pages, array

    def close(self) -> None:
        self._forks = _forks
        while self._loans:
            self._loans.popitem()[0].close()

    def _import(self, size: int) -> HostPages | None:
        try:
            return HostPages(self._context, size)
        except DeviceLostError:
            raise
        except DeviceError:  # copying always works
            self._is_possible = False
            return None


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_fork)
