"""Spreads the host's work over its cores."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_Item = TypeVar("_Item")

_PIECE_BYTES = 2 << 20  # a smaller one is copied before a thread has woken up for it
_MOST_PIECES = min((os.cpu_count() or 1) // 2, 8)  # two threads of one core gain nothing

# Starting a thread takes as long as copying a piece, so these stay once they are needed.
_copiers = ThreadPoolExecutor(max(_MOST_PIECES - 1, 1), "vkdelegate-copy")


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
    count = min(target.nbytes // _PIECE_BYTES, _MOST_PIECES)
    if count < 2:
        target[...] = source
        return
    axis = next((at for at, size in enumerate(target.shape) if size >= count), 0)
    pieces = list(zip(np.array_split(target, count, axis), np.array_split(source, count, axis)))
    jobs: dict[int, Future[None]] = {}
    try:
        try:
            for at in range(1, count):
                jobs[at] = _copiers.submit(np.copyto, *pieces[at])
        except RuntimeError:  # its thread did not start, but the job is queued all the same
            _copiers.shutdown(cancel_futures=True)
        for at, piece in enumerate(pieces):
            if at not in jobs or jobs[at].cancel():
                np.copyto(*piece)
    finally:  # even after Ctrl-C, since mapped memory may be gone once this returns
        for job in [job for job in jobs.values() if not job.cancel()]:
            job.result()


def copy_of(source: NDArray[Any]) -> NDArray[Any]:
    target = np.empty_like(source)
    copy_into(target, source)
    return target
