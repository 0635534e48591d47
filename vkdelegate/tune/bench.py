"""Times workloads under several targets, and rejects those that change their results."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from vkdelegate.api.comparison import default_tolerance, difference
from vkdelegate.check.replay import results_of
from vkdelegate.check.trials import identity, pipelines
from vkdelegate.compiler.compiler import Compiler, Input
from vkdelegate.errors import DeviceError, DeviceLostError, InputError, UnsupportedError
from vkdelegate.format.executable import Executable
from vkdelegate.format.target import Target
from vkdelegate.runtime.player import Plan, Player
from vkdelegate.runtime.progress import Progress
from vkdelegate.runtime.weights import Weights
from vkdelegate.tune.workloads import Workload
from vkdelegate.vk.device import Device

WARM_UP_SECONDS = 0.5  # a GPU clocks down while the host compiles, so warming up goes by time
_BATCH = 8 * (os.cpu_count() or 1)  # new pipelines: enough to keep the host's cores busy
_SHORTEST_CALL, _MOST_REPEATS = 5e-4, 32  # repeats hide what a submission costs
_HOPELESS = 2.0  # times the best. So slow a candidate is timed only twice.
_MOST_COMPARED = 1 << 14


class Budget(Progress):
    """The seconds that tuning may take. Each phase may run until its share of them has passed."""

    def __init__(self, seconds: float) -> None:
        super().__init__("Tuning", math.ceil(seconds), "s")
        self._seconds, self._start, self._shown = seconds, perf_counter(), 0
        self._deadline = math.inf
        self.ran_out = False  # whether any phase was cut short

    @property
    def spent(self) -> float:
        return perf_counter() - self._start

    def begin(self, doing: str, until: float = math.inf) -> None:
        self.doing, self._deadline = doing, until * self._seconds

    def has_time(self) -> bool:
        spent = self.spent
        self.advance(int(spent) - self._shown)
        self._shown = int(spent)
        self.ran_out |= spent >= self._deadline
        return spent < self._deadline


class Bench:
    def __init__(self, device: Device, budget: Budget) -> None:
        self._device, self._budget = device, budget
        self._compiled: set[Hashable] = set()
        self._references: dict[Workload, list[Any]] = {}

    def seconds(
        self, jobs: Mapping[Workload, Sequence[Target]], rounds: int = 5
    ) -> dict[Workload, list[float]]:
        """The time of each workload under each of its targets, as far as the budget goes.

        It is infinite under a target that fails, or whose results are not those of the first
        target that the workload ever ran under.
        """
        found: dict[Workload, list[float]] = {}
        batch: dict[Workload, list[Executable | None]] = {}
        for at, (workload, targets) in enumerate(jobs.items(), 1):
            batch[workload] = [_compile(workload, t) for t in targets if self._budget.has_time()]
            wanted = pipelines(each for row in batch.values() for each in row if each)
            if len(set(wanted) - self._compiled) < _BATCH and at < len(jobs):
                continue
            self._compiled.update(wanted)
            for start in range(0, len(wanted), 2 * _BATCH):
                if self._budget.has_time():
                    with suppress(DeviceError):  # the candidate that is at fault meets it again
                        self._device.pipelines.get(wanted[start : start + 2 * _BATCH])
            for position, (each, executables) in enumerate(batch.items()):
                if not self._budget.has_time():
                    return found
                if times := self._time(each, executables, rounds, is_cold=position == 0):
                    found[each] = times
            batch = {}
        return found

    def _time(
        self, workload: Workload, candidates: list[Executable | None], rounds: int, is_cold: bool
    ) -> list[float]:
        """Candidates take turns, so that a change of clock or of load meets all alike."""
        keys = [each and identity(each) for each in candidates]
        distinct = {key: each for key, each in zip(keys, candidates) if each}
        weights = Weights(self._device, workload.data)
        player = Player(weights)

        def call(plan: Plan) -> float:
            if not workload.is_repeatable:
                weights.reset_state()
            start = perf_counter()
            player.run(plan, workload.inputs)
            return perf_counter() - start

        try:
            plans, repeats = {}, 0
            for key, executable in distinct.items():
                if not self._budget.has_time():
                    return []
                if self._is_right(workload, executable, weights):
                    if not repeats:
                        plan = Plan(executable)
                        wanted = math.ceil(_SHORTEST_CALL / min(call(plan), call(plan)))
                        repeats = min(wanted, _MOST_REPEATS) if workload.is_repeatable else 1
                    plans[key] = Plan(_repeated(executable, repeats))
            samples: dict[Hashable, list[float]] = {key: [] for key in plans}
            for done in range(rounds + 1):
                if done == 1 and plans:  # all are recorded now
                    seconds = WARM_UP_SECONDS if is_cold else WARM_UP_SECONDS / 20
                    _warm_up(call, next(iter(plans.values())), seconds)
                if done == 3 and plans:
                    limit = _HOPELESS * min(map(min, samples.values()))
                    plans = {key: plans[key] for key in plans if min(samples[key]) <= limit}
                for key, plan in plans.items():
                    samples[key].append(call(plan) / repeats)
                if done and not self._budget.has_time():
                    break
        finally:
            player.close()
            weights.close()
        # The first call may have had to record.
        times = {key: float(np.median(each[1:])) for key, each in samples.items()}
        return [times.get(key, math.inf) for key in keys]

    def _is_right(self, workload: Workload, executable: Executable, weights: Weights) -> bool:
        weights.reset_state()
        try:
            arrays = map(np.ravel, results_of(executable, weights, workload.inputs))
        except DeviceLostError:
            raise
        except (DeviceError, InputError):
            return False
        # Rounding alone may change an index or a comparison, so only floats count.
        found = [
            each[:: len(each) // _MOST_COMPARED | 1].copy()
            for each in arrays
            if each.dtype.kind == "f"
        ]
        expected = self._references.setdefault(workload, found)
        tolerance = default_tolerance([workload.graph])
        return all(difference(*pair) <= tolerance for pair in zip(found, expected))


def _compile(workload: Workload, target: Target) -> Executable | None:
    inputs = [Input(x.shape) if isinstance(x, np.ndarray) else x for x in workload.inputs]
    try:
        return Compiler(target, workload.data).prepare(workload.graph).compile(inputs)
    except UnsupportedError:
        return None


def _repeated(executable: Executable, count: int) -> Executable:
    """Does its work `count` times, and hands over its results once."""
    if count < 2:
        return executable
    work = [[each for each in stage if each.layer != "output"] for stage in executable.stages]
    return replace(
        executable, submissions=[[*filter(None, work)] * (count - 1) + executable.stages]
    )


def _warm_up(call: Callable[[Plan], float], plan: Plan, seconds: float) -> None:
    end = perf_counter() + seconds
    while perf_counter() < end:
        call(plan)
