"""Runs the test cases of a bundled program."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from vkdelegate.api.comparison import default_tolerance, difference
from vkdelegate.api.loaded_file import LoadedFile
from vkdelegate.cli.terminal import print_table
from vkdelegate.errors import Error, FormatError, plain
from vkdelegate.format.bundle import Item, TestCase
from vkdelegate.runtime.conversion import to_numpy


def check(loaded: LoadedFile, method: str | None, tolerance: float | None, as_json: bool) -> None:
    """Cases run in order and state carries over, as it did when their results were recorded."""
    file = loaded.file
    cases = [case for case in file.test_cases or [] if method in (None, case.method)]
    if not cases:
        which = "" if method is None else f" for {method!r}"
        raise Error(f"{file.source.name} has no test cases{which}. Give it inputs to run on.")
    if tolerance is None:
        plans = map(file.method, {case.method for case in cases})
        tolerance = default_tolerance(g for plan in plans for g in file.graphs(plan).values())
    errors = [_error(loaded, case) for case in cases]
    rows = [
        (number, case.method, error, error <= tolerance)
        for number, (case, error) in enumerate(zip(cases, errors))
    ]
    if as_json:
        results = [
            {"method": name, "error": error if math.isfinite(error) else None, "passed": passed}
            for _, name, error, passed in rows
        ]
        report = {"device": loaded.device.name, "tolerance": tolerance, "cases": results}
        print(json.dumps(report, indent=2))
    else:
        print(plain(f"Test cases on {loaded.device.name}, at a tolerance of {tolerance:g}"))
        shown = [(n, name, f"{e:.2g}", "passed" if ok else "FAILED") for n, name, e, ok in rows]
        print_table(("case", "method", "error", "result"), shown)
    if failures := sum(not passed for *_, passed in rows):
        raise Error(f"{failures} of {len(cases)} test cases failed. `verify` can find the layer.")


def _error(loaded: LoadedFile, case: TestCase) -> float:
    method = loaded.method(case.method)
    signature = method.signature
    if (len(case.inputs), len(case.expected)) != (len(signature.inputs), len(signature.outputs)):
        raise FormatError(
            f"A test case has {len(case.inputs)} inputs and {len(case.expected)} results, which "
            f"does not fit {signature.describe()}. Bundle it again."
        )
    results = method.run([_value(item) for item in case.inputs])
    return max(map(difference, results, map(_value, case.expected)), default=0.0)


def _value(item: Item) -> Any:
    return to_numpy(np.array(item.value), item.dtype) if item.dtype else item.value
