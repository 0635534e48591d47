"""Checks that long runs leave memory and handles flat, and that threads do not change results.

python -m scripts.stress.soak

It needs Linux.
"""

from __future__ import annotations

import ctypes
import gc
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product
from pathlib import Path
from random import Random
from threading import Barrier
from time import sleep
from typing import Any, NamedTuple

import numpy as np

import vkdelegate
from scripts.stress import stored
from scripts.stress.driver import Driver, intercepted
from vkdelegate.vk.device import open_device

_HOST_SLACK_BYTES = 2 << 20  # malloc and Python keep pages that are partly in use


class Usage(NamedTuple):
    host_bytes: int
    device_bytes: int
    handles: int
    files: int

    @staticmethod
    def of(driver: Driver) -> Usage:
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return Usage(
            pages * os.sysconf("SC_PAGE_SIZE"),
            open_device().memory.used_bytes,
            sum(driver.objects.values()),
            _lasting_files(),
        )


def _lasting_files() -> int:
    """A driver writes its shader cache on a thread of its own, which holds a file for a moment."""
    counts = []
    for _ in range(5):
        counts.append(len(os.listdir("/proc/self/fd")))
        sleep(0.01)
    return min(counts)


def assert_flat(driver: Driver, step: Callable[[], object], warm_up: int, count: int) -> str:
    for _ in range(warm_up):
        step()
    before = Usage.of(driver)
    for _ in range(count):
        step()
    after = Usage.of(driver)
    report = f"\n  before: {before}\n  after:  {after}"
    assert after[1:] == before[1:], report
    assert after.host_bytes <= before.host_bytes + _HOST_SLACK_BYTES, report
    return report


def calls(count: int) -> str:
    """One in ten keeps its tensors on the device, and one in ten fails."""
    file, turns = stored.read("v1/state"), cycle(range(10))
    row, position = file.calls[0].inputs
    with intercepted() as driver, file.load() as model:

        def call() -> None:
            turn = next(turns)
            try:
                model(model.to_device(row) if turn == 0 else row, position + 9 * (turn == 5))
                assert turn != 5
            except vkdelegate.InputError:
                assert turn == 5

        return assert_flat(driver, call, max(count // 100, 20), count)


def loads(count: int) -> str:
    path, file = stored.FOLDER / "v1/external_weights.pte", stored.read("v1/external_weights")

    def load_and_close() -> None:
        with vkdelegate.load(path) as model:
            file.assert_answers(model)

    with intercepted() as driver:
        return assert_flat(driver, load_and_close, max(count // 10, 2), count)


def shapes(count: int) -> str:
    """No shape comes twice. The warm-up meets the largest, and every kernel."""
    distinct = list(product(range(1, 65), range(2, 25)))
    Random(0).shuffle(distinct)
    # A new kernel is a new handle, and only a few shapes have those for a batch of one.
    order = iter(sorted(distinct, key=lambda shape: shape[0] not in (1, 64)))
    with intercepted() as driver, stored.read("v1/dynamic_fp16").load() as model:
        warm_up = len(distinct) - count
        return assert_flat(driver, lambda: model(np.ones(next(order), np.int64)), warm_up, count)


def threads(count: int) -> str:
    """Half of eight threads share a model, and each of the others loads its own."""
    file, random = stored.read("v1/dynamic_fp16"), np.random.default_rng(0)
    inputs = [random.integers(20, size=file.calls[at % 2].inputs[0].shape) for at in range(16)]
    with file.load() as alone:
        expected = [alone(tokens).tobytes() for tokens in inputs]
    start = Barrier(8)

    def work(thread: int) -> int:
        start.wait()
        model, matches = file.load() if thread % 2 else shared, 0
        for at in Random(thread).choices(range(len(inputs)), k=count):
            result: Any = (
                model(inputs[at]) if at % 3 else model(model.to_device(inputs[at])).numpy()
            )
            matches += result.tobytes() == expected[at]
        return matches

    with file.load() as shared, ThreadPoolExecutor(8) as pool:
        matches = sum(pool.map(work, range(8)))
    report = f" {matches} of {8 * count} results match one thread's, bit for bit"
    assert matches == 8 * count, report
    return report


def main() -> None:
    for check, count in ((calls, 100_000), (loads, 1000), (shapes, 1000), (threads, 500)):
        print(f"{check.__name__}({count}):{check(count)}", flush=True)


if __name__ == "__main__":
    main()
