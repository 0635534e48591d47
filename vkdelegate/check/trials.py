"""Runs each case on every path that a device offers."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from vkdelegate.check.replay import results_of
from vkdelegate.check.sketch import Sketch
from vkdelegate.check.table import Case
from vkdelegate.compiler.compiler import Compiler, Input
from vkdelegate.errors import DeviceError, Error, InputError, UnsupportedError
from vkdelegate.format.executable import Executable, PipelineSpec
from vkdelegate.format.target import Target
from vkdelegate.format.tuning import Tuning
from vkdelegate.runtime.progress import Progress
from vkdelegate.runtime.weights import Weights
from vkdelegate.vk.device import Device, open_device

TILE_LISTS = tuple(each.name for each in fields(Tuning) if each.name.endswith("_tiles"))


@dataclass(eq=False)
class Trial:
    """A case as it compiles for one path. Levels that compile it alike share a trial."""

    case: Case
    sketch: Sketch
    executable: Executable
    levels: list[str]
    tile: str = ""  # the one that it was held to
    problem: str = ""  # what went wrong, once it has run
    op: str = ""  # the operator whose result was wrong

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(each.kernel for each in self.executable.dispatches))


def plan(cases: Iterable[Case], target: Target, levels: Sequence[str], tiles: bool) -> list[Trial]:
    trials: dict[Hashable, Trial] = {}
    for case in cases:
        sketch = case.sketch()
        for level in levels:
            own = adapted(target.restricted(level), case)
            for tile, executable in _paths(sketch, own, tiles and case.tiled):
                new = Trial(case, sketch, executable, [], tile)
                trial = trials.setdefault((case, identity(executable)), new)
                trial.levels = list(dict.fromkeys([*trial.levels, level]))
    return list(trials.values())


def run(trials: Sequence[Trial], device: Device) -> None:
    """Fills in what went wrong with each."""
    batch = 4 * (os.cpu_count() or 1)
    with Progress("Checking", len(trials)) as progress:
        for at, trial in enumerate(trials):
            if device.context.loss:
                device = open_device(device.physical.index)
            progress.doing = f"Checking {trial.case.family}"
            if at % batch == 0:
                with suppress(DeviceError):  # the trial that is at fault meets it again
                    device.pipelines.get(pipelines(each.executable for each in trials[at:][:batch]))
            trial.op, trial.problem = judge(trial.sketch, trial.executable, device)
            progress.advance(1)


def adapted(target: Target, case: Case) -> Target:
    return target.with_features(**case.features).with_tuning(**case.tuning)


def compile_sketch(sketch: Sketch, target: Target) -> Executable:
    compiler = Compiler(target, sketch.data).prepare(sketch.graph)
    return compiler.compile([Input(each.shape) for each in sketch.inputs])


def judge(sketch: Sketch, executable: Executable, device: Device) -> tuple[str, str]:
    """The first operator that is wrong, and how. Both are empty if all are right."""
    weights, last = Weights(device, sketch.data), sketch.answers[-1].op
    try:
        results = results_of(executable, weights, sketch.inputs)
    except Error as error:
        is_due = isinstance(error, InputError) and sketch.refusal and sketch.refusal in str(error)
        return ("", "") if is_due else (last, str(error).rstrip("."))
    finally:
        weights.close()
    if sketch.refusal:
        return last, f"{last} accepts what it must refuse"
    for answer, result in zip(sketch.answers, results, strict=True):
        if problem := answer.mismatch(result):
            return answer.op, problem
    return "", ""


def pipelines(executables: Iterable[Executable]) -> list[PipelineSpec]:
    parts = (part for each in executables for part in (each, *each.prepacks))
    return list(dict.fromkeys(pipeline for part in parts for pipeline in part.pipelines))


def identity(executable: Executable) -> Hashable:
    """Equal for two executables of one graph that do the same work."""
    launches = ((each.pipeline, each.grid, each.push) for each in executable.dispatches)
    return *executable.pipelines, *launches


def held_to(target: Target, name: str, *tiles: Any) -> Target:
    """With only these in that list, and without the thresholds that keep them from small work.

    No sizes are folded, so that the pipelines are those that any size would get.
    """
    free = (
        replace(tile, **{each.name: 0 for each in fields(tile) if each.name.startswith("least_")})
        for tile in tiles
    )
    return target.with_tuning(folds_sizes=False, **{name: tuple(free)})


def _paths(sketch: Sketch, target: Target, tiles: bool) -> Iterator[tuple[str, Executable]]:
    yield "", compile_sketch(sketch, target)
    for name in TILE_LISTS if tiles else ():
        for at, tile in enumerate(getattr(target.tuning, name)):
            with suppress(UnsupportedError):  # the device cannot run it, so no model would
                yield f"{name}[{at}]", compile_sketch(sketch, held_to(target, name, tile))
