"""How everything is timed and checked."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

WARM_UP_SECONDS = 0.5  # an idle GPU clocks down, so warming up goes by time
MEASURE_SECONDS = 0.3
TOLERANCES = {"fp16": 1e-2, "fp32": 1e-4}  # of the relative error against fp32 eager


def _repeat(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    end = perf_counter() + seconds
    while (start := perf_counter()) < end or not times:
        call()
        times.append(perf_counter() - start)
    return times


def milliseconds_once(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return (perf_counter() - start) * 1e3


def warm_up(call: Callable[[], object]) -> None:
    call()  # may compile
    _repeat(call, WARM_UP_SECONDS)


def median_milliseconds(call: Callable[[], object]) -> float:
    """`call` must return only when its work is done."""
    warm_up(call)
    return float(np.median(_repeat(call, MEASURE_SECONDS))) * 1e3


def relative_error(actual: Any, expected: Any) -> float:
    expected = np.asarray(expected, np.float32).ravel()
    difference = np.asarray(actual, np.float32).ravel() - expected
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))


def require_close(name: str, found: Any, expected: Any, tolerance: float) -> float:
    error = relative_error(found, expected)
    if not error < tolerance:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.2g}")
    return error
