"""Times what precedes the steady state: loading a file, and meeting a new input shape."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from time import perf_counter

import numpy as np

import vkdelegate
from benchmarks.timing import milliseconds_once, warm_up

NEW_LENGTHS, OTHER_LENGTH = np.random.default_rng(0).permutation(range(5, 256, 5)), 128
# Drivers keep compiled shaders too, which would make a cold start look warm.
_NO_DRIVER_CACHE = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}


def bytecode_in(folder: str | Path) -> dict[str, str]:
    """pip compiles a package as it installs it. A checkout gets its bytecode from a first run."""
    return {"PYTHONPYCACHEPREFIX": str(folder), "PYTHONDONTWRITEBYTECODE": ""}


def load_seconds(folder: Path) -> dict[str, float]:
    """From `load` to the first result in a new process, with an empty cache and then a full one."""
    with tempfile.TemporaryDirectory() as cache:
        caches = {"VKDELEGATE_CACHE": cache} | bytecode_in(cache)
        environment = os.environ | _NO_DRIVER_CACHE | caches
        command = [sys.executable, "-m", "benchmarks.startup", str(folder)]
        return {
            f"{state}_load_s": float(subprocess.check_output(command, env=environment))
            for state in ("cold", "warm")
        }


def shape_milliseconds(folder: Path) -> dict[str, float]:
    """Calls a text encoder on many lengths, in a shuffled order, three times over."""
    for _ in ("to compile the pipelines", "to measure"):
        with vkdelegate.load(folder / "model.pte") as model:
            new, seen, steady = [_call_each(model, NEW_LENGTHS) for _ in range(3)]
    return {
        "new_shape_ms": float(np.median(new)),
        "slowest_new_shape_ms": max(new),
        "seen_shape_ms": float(np.median(seen)),
        "steady_shape_ms": float(np.median(steady)),
    }


def _call_each(model: vkdelegate.Model, lengths: Iterable[int]) -> list[float]:
    warm_up(lambda: _call(model, OTHER_LENGTH))
    return [_call(model, length) for length in lengths]


def _call(model: vkdelegate.Model, length: int) -> float:
    ones = np.ones((1, length), np.int64)
    return milliseconds_once(lambda: model(ones, ones))


def _print_load_seconds(folder: Path) -> None:
    _, *inputs = np.load(folder / "arrays.npz").values()
    start = perf_counter()
    vkdelegate.load(folder / "model.pte")(*inputs)
    print(perf_counter() - start)


if __name__ == "__main__":
    _print_load_seconds(Path(sys.argv[1]))
