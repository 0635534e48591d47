"""The search. A change is kept only if whole workloads are faster with it, and still right."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from vkdelegate.format.target import Target
from vkdelegate.format.tuning import Tuning
from vkdelegate.tune import candidates, products
from vkdelegate.tune.bench import Bench, Budget
from vkdelegate.tune.candidates import Change
from vkdelegate.tune.products import Kernel
from vkdelegate.tune.vetting import Vetting
from vkdelegate.tune.workloads import Layer, Workload

BUILT_IN, TUNED = "built-in", "tuned"

_NOISE = 0.015  # a workload whose time changes by less than this has not changed
_LOSS_AVERSION = 4  # a workload that gets slower counts this many times one that gets faster
_FINAL_ROUNDS = 21


@dataclass(frozen=True)
class Outcome:
    targets: dict[str, Target]
    seconds: dict[Workload, dict[str, float]]  # under each of the targets
    winner: str


def badness(seconds: Mapping[Workload, Sequence[float]], candidate: int) -> float:
    """Below zero if the candidate is better than the first one."""
    total = 0.0
    for workload, times in seconds.items():
        if times[candidate] != times[0]:
            if times[candidate] == math.inf:
                return math.inf
            change = math.log(times[candidate] / min(times[0], 1e3 * times[candidate]))
            beyond_noise = _LOSS_AVERSION * max(change - _NOISE, 0) + min(change + _NOISE, 0)
            total += workload.importance * beyond_noise
    return total


@dataclass
class Search:
    built_in: Target
    suite: Sequence[Workload]
    layers: Sequence[Layer]
    bench: Bench
    vetting: Vetting
    budget: Budget
    knows_cores: bool = True

    def run(self, rivals: Mapping[str, Tuning]) -> Outcome:
        """Starts from the last of `rivals`, if any. The winner has beaten them and the built-in."""
        own = self.built_in.tuning
        known = [own, *rivals.values(), *candidates.built_in_tunings(own)]
        self.budget.begin("Checking tiles", until=0.2)
        self.vetting.try_tiles(candidates.tiles(known))
        known = [self.vetting.cleaned(each) for each in known]
        tuning = known[len(rivals)]

        self.budget.begin("Timing known targets", until=0.35)
        tuning = self._improve(tuning, [[vars(each) for each in known]])
        if not self.knows_cores:
            tuning = self._improve(tuning, [candidates.core_counts(tuning)])

        kernels = [Kernel(True)] * bool(self.built_in.features.fragment) + [Kernel(False)]
        fits = []
        for at, kernel in enumerate(kernels, 1):
            self.budget.begin("Timing products", until=0.35 + 0.3 * at / len(kernels))
            target, pool = self._target(tuning), self.vetting.sound[kernel.tiles_field]
            samples = products.measure(self.bench, target, kernel, pool, self.layers)
            fits.append([products.fit(samples, target, kernel), *_choices(kernel, known)])
        self.budget.begin("Timing the fitted tiles", until=0.72)
        tuning = self._improve(tuning, fits)

        self.budget.begin("Timing thresholds", until=0.88)
        settled = [name for each in kernels for name in (each.tiles_field, each.costs_field)]
        before, groups = tuning, candidates.alternatives(tuning, known, settled)
        tuning = self._improve(tuning, groups)

        self.budget.begin("Comparing")
        entrants = dict(zip([BUILT_IN, *rivals], known))
        return self._final(entrants, [tuning, before])

    def _improve(self, base: Tuning, groups: Sequence[Sequence[Change]]) -> Tuning:
        """Takes the best change of each group, if it is a gain. All are timed together."""
        tunings = list(dict.fromkeys([base, *(replace(base, **c) for g in groups for c in g)]))
        targets = list(map(self._target, tunings))
        # The built-in target goes first, and so gives the reference.
        trusted = self._target(self.vetting.cleaned(self.built_in.tuning))
        timed = self.bench.seconds(dict.fromkeys(self.suite, (trusted, *targets)))
        seconds = {workload: times[1:] for workload, times in timed.items()}
        scores = {tuning: badness(seconds, at) for at, tuning in enumerate(tunings)}
        improved = base
        for group in groups:
            best = min([Change(), *group], key=lambda change: scores[replace(base, **change)])
            improved = replace(improved, **best)
        return improved

    def _final(self, entrants: Mapping[str, Tuning], found: Sequence[Tuning]) -> Outcome:
        """Changes that help one by one may hurt together, so `found` has an earlier result too."""
        tunings = [*entrants.values(), *dict.fromkeys(found)]
        targets = list(map(self._target, tunings))
        seconds = self.bench.seconds(dict.fromkeys(self.suite, targets), _FINAL_ROUNDS)
        scores = [badness(seconds, at) for at in range(len(targets))]
        ranked = sorted(range(len(targets)), key=scores.__getitem__)  # ties go to the earlier
        winner = next(at for at in ranked if at == 0 or self.vetting.accepts(targets[at]))
        places = {name: at for at, name in enumerate(entrants)}
        tuned = min(range(len(entrants), len(targets)), key=scores.__getitem__)
        places[TUNED] = winner if winner >= len(entrants) else tuned
        return Outcome(
            {name: targets[at] for name, at in places.items()},
            {w: {name: times[at] for name, at in places.items()} for w, times in seconds.items()},
            next(name for name, at in places.items() if at == winner),
        )

    def _target(self, tuning: Tuning) -> Target:
        return replace(self.built_in, tuning=tuning)


def _choices(kernel: Kernel, known: Sequence[Tuning]) -> list[Change]:
    names = kernel.tiles_field, kernel.costs_field
    return [{name: getattr(tuning, name) for name in names} for tuning in known]
