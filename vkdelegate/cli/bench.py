"""Time a model from host input to host output, and measure its GPU memory.

examples:
  vkdelegate bench model.pte                     with seeded random inputs
  vkdelegate bench model.pte image.npy --seconds 10 --json
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from vkdelegate.api.inspector import Inspector
from vkdelegate.api.signature import ScalarInput, TensorInput
from vkdelegate.cli import inputs
from vkdelegate.cli.terminal import byte_size, print_table
from vkdelegate.errors import plain
from vkdelegate.runtime.conversion import to_numpy

_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def configure(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser)
    parser.add_argument(
        "--seconds",
        type=inputs.positive,
        default=2.0,
        help="how long to measure, after warming up for half as long (default: 2)",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def execute(options: argparse.Namespace) -> None:
    start = perf_counter()
    with inputs.load_model(options) as model:
        load_ms = (perf_counter() - start) * 1e3
        inspector = Inspector(model)
        signature = inspector.signature
        given = inputs.choose_inputs(options, signature)
        values = list(map(_converted, signature.inputs, given))
        args, kwargs = signature.arguments(values)

        def call() -> None:
            model(*args, **kwargs)

        (first_ms,) = repeat(call, 0)
        repeat(call, options.seconds / 2)  # an idle GPU clocks down, so warming up goes by time
        times = repeat(call, options.seconds)
        memory_bytes = inspector.device_bytes

    latency = {name: float(np.percentile(times, rank)) for name, rank in _PERCENTILES.items()}
    if options.json:
        report = {
            "device": model.device,
            "method": signature.name,
            "load_ms": load_ms,
            "first_call_ms": first_ms,
            "calls": len(times),
            **{f"{name}_ms": ms for name, ms in latency.items()},
            "memory_bytes": memory_bytes,
        }
        print(json.dumps(report, indent=2))
        return
    print(plain(f"{signature.name} on {model.device}: {len(times)} calls"))
    figures = {"load": load_ms, "first call": first_ms, **latency}
    rows = [(name, f"{ms:.3f} ms") for name, ms in figures.items()]
    print_table(("measure", "value"), [*rows, ("GPU memory", byte_size(memory_bytes))])


def _converted(spec: TensorInput | ScalarInput, value: Any) -> Any:
    """So that no timed call converts it again, unless NumPy lacks its type."""
    array = spec.convert(value)
    return to_numpy(array, spec.dtype) if isinstance(spec, TensorInput) else array


def repeat(call: Callable[[], object], seconds: float) -> list[float]:
    """The milliseconds that each call took. There is at least one."""
    times: list[float] = []
    end = perf_counter() + seconds
    while (start := perf_counter()) < end or not times:
        call()
        times.append((perf_counter() - start) * 1e3)
    return times
