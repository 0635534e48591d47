"""Compiles real-sized work with the vendors' compilers, and fails on an error or a spill.

The drivers are kept in .drivers, or in VKDELEGATE_DRIVERS, with what they said of each pipeline.
Nothing runs, so no answer is checked and no time is measured.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping

from scripts.drivers import metal, workloads
from scripts.drivers.gpus import GPUS, Gpu
from scripts.drivers.shims import Shim, Statistics
from vkdelegate.cli.terminal import print_table
from vkdelegate.compiler import targets

_METAL = "metal"
_QUICK = ("rdna3", "vega", "iris-xe", "lunar-lake", "adreno", "m1", _METAL)
_HEADS = "GPU", "family", "pipelines", "errors", "spill", "worst", "least occupancy of a product"

Results = list[tuple[str, Statistics | str]]  # for each pipeline, a label and what came of it


def main() -> None:
    gpus = {gpu.name: gpu for gpu in GPUS}
    parser = argparse.ArgumentParser(prog="python -m scripts.drivers", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(gpus)} {_METAL}")
    parser.add_argument("--quick", action="store_true", help="fewer workloads, and no emulator")
    parser.add_argument("--each", action="store_true", help="print a row for each pipeline")
    options = parser.parse_args()
    if unknown := set(options.names) - {*gpus, _METAL}:
        parser.error(f"there is no GPU {min(unknown)!r}")
    work = workloads.QUICK if options.quick else tuple(workloads.WORKLOADS)

    rows, problems = [], []
    for name in options.names or (_QUICK if options.quick else (*gpus, _METAL)):
        row, found = translate(work) if name == _METAL else survey(gpus[name], work, options.each)
        rows.append([name, *map(str, row)])
        problems += [f"{name}: {problem}" for problem in found]
    print_table(_HEADS, rows)
    sys.exit("\n".join(problems) or None)


def survey(gpu: Gpu, work: tuple[str, ...], each: bool) -> tuple[list[object], list[str]]:
    """A row of the table, and the problems."""
    shim = Shim(gpu)
    verdict = targets.judge(shim.report())
    labels = workloads.pipelines(verdict.target, work)
    results = [(labels[pipeline], result) for pipeline, result in shim.compile(labels).items()]
    if each:
        _print_each(gpu, results)
    row, problems = summarize(gpu, results)
    if verdict.family != gpu.family:
        problems.append(f"the table takes it for {verdict.family}, not {gpu.family}")
    return [verdict.family, *row], problems


def summarize(gpu: Gpu, results: Results) -> tuple[list[object], list[str]]:
    errors = [f"{label} fails: {error}" for label, error in results if isinstance(error, str)]
    compiled = [(label, found) for label, found in results if isinstance(found, Mapping)]
    spills = [(label, count) for label, found in compiled if (count := gpu.spills(found))]
    unit = gpu.driver.occupancy
    products = [(label, found[unit]) for label, found in compiled if label.startswith("gemm_")]
    problems = errors + [f"{label} spills {count}" for label, count in spills]
    problems += [
        f"{label} has too few {unit}: {count}"
        for label, count in products
        if count < gpu.least_product_occupancy
    ]
    worst = max((count for _, count in spills), default=0)
    least = min((count for _, count in products), default=0)
    return [len(results), len(errors), len(spills), worst, f"{least} ({unit})"], problems


def translate(work: tuple[str, ...]) -> tuple[list[object], list[str]]:
    labels = workloads.pipelines(targets.named("apple"), work)
    errors = [(label, metal.translation_error(each.spirv)) for each, label in labels.items()]
    problems = [f"{label} fails: {error}" for label, error in errors if error]
    return ["apple", len(labels), len(problems), "", "", ""], problems


def _print_each(gpu: Gpu, results: Results) -> None:
    shown = gpu.driver.registers, gpu.driver.occupancy
    rows = [
        [label, str(gpu.spills(found)), *(str(found[name]) for name in shown)]
        for label, found in results
        if isinstance(found, Mapping)
    ]
    print_table((gpu.name, "spills", *shown), rows)


if __name__ == "__main__":
    main()
