"""Spreads the host's work over its cores."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_Item = TypeVar("_Item")

_PIECE_BYTES = 2 << 20  # a smaller one is copied before a thread has woken up for it
_MOST_PIECES = min((os.cpu_count() or 1) // 2, 8)  # two threads of one core gain nothing

_offered: SimpleQueue[_Piece] = SimpleQueue()


def side_by_side(work: Callable[[_Item], object], items: Sequence[_Item]) -> None:
    """No thread outlives the call. `work` may be given an item twice."""
    if (workers := min(len(items), os.cpu_count() or 1)) > 1:
        # No thread can start once Python is exiting, or where the system has none left.
        with suppress(RuntimeError), ThreadPoolExecutor(workers) as pool:
            list(pool.map(work, items))
            return
    for item in items:
        work(item)


def copy_into(target: NDArray[Any], source: NDArray[Any]) -> None:
    """One core copies a large batch more slowly than the GPU runs it."""
    if target.nbytes < 2 * _PIECE_BYTES or _MOST_PIECES < 2:
        target[...] = source
        return
    count = min(target.nbytes // _PIECE_BYTES, _MOST_PIECES)
    axis = next((at for at, size in enumerate(target.shape) if size >= count), 0)
    pieces = list(map(_Piece, *(np.array_split(each, count, axis) for each in (target, source))))
    try:
        with suppress(RuntimeError):  # no thread can start
            for number, piece in enumerate(pieces[:-1]):
                _start_copier(number)
                _offered.put(piece)
        for piece in reversed(pieces):
            piece.copy()
    except BaseException:
        # The target may be reused or unmapped once this returns, so not even Ctrl-C ends the wait.
        while any(piece.arrays for piece in pieces):
            with suppress(KeyboardInterrupt):
                for piece in pieces:
                    piece.abandon()
        raise


def copy_of(source: NDArray[Any]) -> NDArray[Any]:
    if source.nbytes < 2 * _PIECE_BYTES:
        return source.copy()
    target = np.empty_like(source)
    copy_into(target, source)
    return target


class _Piece:
    """Copied by whichever thread gets to it first. Any other waits for that one."""

    def __init__(self, target: NDArray[Any], source: NDArray[Any]) -> None:
        self.arrays: tuple[NDArray[Any], NDArray[Any]] | None = target, source
        self._lock = threading.Lock()

    def copy(self) -> None:
        with self._lock:
            if self.arrays:
                np.copyto(*self.arrays)
            self.arrays = None

    def abandon(self) -> None:
        with self._lock:
            self.arrays = None


@cache
def _start_copier(number: int) -> None:
    """Starting a thread takes as long as copying a piece, so it stays once it is needed."""

    def serve() -> None:
        while True:
            with suppress(Exception):  # the caller tries the piece again, and gets the error
                _offered.get().copy()

    threading.Thread(target=serve, name=f"vkdelegate-copy-{number}", daemon=True).start()
