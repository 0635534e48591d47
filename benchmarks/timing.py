"""How everything is timed and checked."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

WARM_UP_SECONDS = 0.5  # an idle GPU clocks down, so warming up goes by time
MEASURE_SECONDS = 0.4


def median_milliseconds(call: Callable[[], object]) -> float:
    """`call` must return only when its work is done."""
    call()
    for seconds in (WARM_UP_SECONDS, MEASURE_SECONDS):
        times, end = [], perf_counter() + seconds
        while (start := perf_counter()) < end or not times:
            call()
            times.append(perf_counter() - start)
    return float(np.median(times)) * 1e3


def relative_error(actual: Any, expected: Any) -> float:
    expected = np.asarray(expected, np.float32).ravel()
    difference = np.asarray(actual, np.float32).ravel() - expected
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))
