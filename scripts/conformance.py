"""Runs the operator suite that ships in the executorch wheel through vkdelegate.

Each case is exported, run on the GPU and compared with eager PyTorch. Whether it is one delegate
is read from the program itself. Results are kept as they come, so that a run can be resumed.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import importlib
import itertools
import json
import multiprocessing
import pkgutil
import re
import sys
import unittest
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.schema import DelegateCall, KernelCall
from torch.utils import _pytree as pytree

import vkdelegate
from vkdelegate.pytorch.compat import less_overhead

SUITE = "executorch.backends.test.suite.operators"
TOLERANCE = 2e-4
REQUIRED_SHARE = 0.97

ONE_DELEGATE = "one delegate"
SPLIT = "not one delegate"
NOT_EXPORTED = "does not export"
FAILED = "failed"

warnings.filterwarnings("ignore", category=FutureWarning)


class Outcome(NamedTuple):
    status: str
    detail: str = ""


class Runner:
    """Stands in for the suite's `test_runner` fixture. A test may hand it several cases."""

    _flow = SimpleNamespace(quantize=False)

    def __init__(self, native: Path | None) -> None:
        self._native = native
        self.outcomes: list[Outcome] = []

    def lower_and_run_model(
        self,
        model: torch.nn.Module,
        inputs: tuple[Any, ...],
        generate_random_test_inputs: bool = True,
        dynamic_shapes: Any = None,
    ) -> None:
        try:
            program = torch.export.export(model.eval(), inputs, dynamic_shapes=dynamic_shapes)
            with torch.no_grad():
                expected = model(*pytree.tree_map_only(torch.Tensor, torch.clone, inputs))
        except Exception as error:
            self.outcomes.append(Outcome(NOT_EXPORTED, describe(error)))
            return
        try:
            self.outcomes.append(lower_and_compare(program, inputs, expected, self._native))
        except Exception as error:
            self.outcomes.append(Outcome(FAILED, describe(error)))


def lower_and_compare(
    program: torch.export.ExportedProgram,
    inputs: tuple[Any, ...],
    expected: Any,
    native: Path | None,
) -> Outcome:
    partitioner = vkdelegate.VulkanPartitioner(native=native is not None)
    lowered = to_edge_transform_and_lower(
        program,
        partitioner=[partitioner],
        compile_config=EdgeCompileConfig(
            _check_ir_validity=False
        ),  # as the suite's own runner does
    ).to_executorch()
    inputs = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)
    if native:  # the inputs that were changed come first among its results
        actual = run_natively(native, bytes(lowered.buffer), inputs)
        actual = actual[len(actual) - len(pytree.tree_leaves(expected)) :]
    else:
        with vkdelegate.load(bytes(lowered.buffer)) as model:
            actual = model(*inputs)
    for got, wanted in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        torch.testing.assert_close(got, wanted, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)

    (plan,) = lowered.executorch_program.execution_plan
    calls = [each.instr_args for chain in plan.chains for each in chain.instructions]
    if len(calls) == 1 and isinstance(calls[0], DelegateCall):
        return Outcome(ONE_DELEGATE)
    outside = {plan.operators[each.op_index].name for each in calls if isinstance(each, KernelCall)}
    reasons = partitioner.report.describe_refusals() if partitioner.report.refused else ""
    return Outcome(SPLIT, " ".join([*sorted(outside), *reasons.split()]))


def run_natively(backend: Path, program: bytes, inputs: tuple[Any, ...]) -> Any:
    """In ExecuTorch's runtime, where nothing but the C++ library registers our backend."""
    from executorch.runtime import Runtime

    ctypes.CDLL(str(backend.resolve()))
    method = Runtime.get().load_program(program).load_method("forward")
    return method.execute(pytree.tree_leaves(inputs))


def describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def find_tests() -> Iterator[str]:
    for file in pkgutil.iter_modules(importlib.import_module(SUITE).__path__):
        module = importlib.import_module(f"{SUITE}.{file.name}")
        for name, test in vars(module).items():
            if name.startswith("test_") and callable(test):
                yield f"{file.name}::{name}"


def parameter_sets(test: Any) -> Iterator[dict[str, Any]]:
    """The arguments that the test's `pytest.mark.parametrize` marks give it."""
    axes = []
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize":
            names, rows = mark.args
            names = re.findall(r"\w+", names) if isinstance(names, str) else names
            axes.append(
                [dict(zip(names, row if names[1:] else [row], strict=True)) for row in rows]
            )
    for combination in itertools.product(*axes):
        yield {name: value for each in combination for name, value in each.items()}


@less_overhead()
def run_test(name: str, native: Path | None = None) -> list[Outcome]:
    file, _, function = name.partition("::")
    test, runner = getattr(importlib.import_module(f"{SUITE}.{file}"), function), Runner(native)
    torch.manual_seed(zlib.crc32(name.encode()))
    for parameters in parameter_sets(test):
        with contextlib.suppress(unittest.SkipTest):  # the suite's own choice, for every backend
            test(runner, **parameters)
    return runner.outcomes


def run_tests(names: list[str], jobs: int, native: Path | None) -> Iterator[list[Outcome]]:
    run = partial(run_test, native=native)
    if jobs == 1:
        yield from map(run, names)
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(run, names)


def read_results(path: Path) -> dict[str, list[Outcome]]:
    """The latest outcomes of each test."""
    results = {}
    for line in path.read_text().splitlines():
        with contextlib.suppress(ValueError):  # an interrupted run may leave half a line
            name, outcomes = json.loads(line)
            results[name] = [Outcome(*each) for each in outcomes]
    return results


def report(results: dict[str, list[Outcome]]) -> bool:
    """Prints every case that is not one delegate, then the totals. Returns whether they pass."""
    counts: Counter[str] = Counter()
    for name, outcomes in results.items():
        for number, (status, detail) in enumerate(outcomes):
            counts[status] += 1
            if status != ONE_DELEGATE:
                print(f"{name}[{number}] {status}: {detail}")
    exported = counts.total() - counts[NOT_EXPORTED]
    share = counts[ONE_DELEGATE] / max(exported, 1)
    print(
        f"{counts.total()} cases in {len(results)} tests; {exported} export. "
        f"{counts[ONE_DELEGATE]} are one delegate ({share:.1%}), {counts[SPLIT]} are not, "
        f"and {counts[FAILED]} fail at a tolerance of {TOLERANCE:g}."
    )
    return not counts[FAILED] and share >= REQUIRED_SHARE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="a regular expression for FILE::TEST"
    )
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run each Nth test")
    parser.add_argument("--native", type=Path, help="run through this libvkdelegate_executorch")
    parser.add_argument("--results", type=Path, default=Path("build/conformance.jsonl"))
    parser.add_argument(
        "--resume", action="store_true", help="run only the tests that have not passed yet"
    )
    options = parser.parse_args()
    names = [name for name in find_tests() if re.search(options.pattern, name)]
    names = names[:: max(options.every, 1)]
    if not names or options.jobs < 1:
        parser.error("--jobs must be positive" if names else f"no test matches {options.pattern!r}")

    path: Path = options.results
    path.parent.mkdir(parents=True, exist_ok=True)
    results = read_results(path) if options.resume and path.exists() else {}
    waiting = [
        name
        for name in names
        if name not in results or any(each.status in (FAILED, SPLIT) for each in results[name])
    ]
    with path.open("a" if options.resume else "w") as file:
        finished = zip(waiting, run_tests(waiting, options.jobs, options.native), strict=True)
        for done, (name, outcomes) in enumerate(finished, 1):
            results[name] = outcomes
            print(json.dumps([name, outcomes]), file=file, flush=True)
            print(f"[{done}/{len(waiting)}] {name}", file=sys.stderr)
    return 0 if report({name: results[name] for name in names}) else 1


if __name__ == "__main__":
    sys.exit(main())
