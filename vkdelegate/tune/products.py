"""Times product tiles on single layers, and fits the costs by which the compiler chooses one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, fields
from itertools import filterfalse
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkdelegate.check import trials
from vkdelegate.format.target import Target
from vkdelegate.format.tuning import ProductCosts, ProductTile
from vkdelegate.ir.tensor import ceil_div
from vkdelegate.kernels import tiles
from vkdelegate.kernels.tiles import Problem
from vkdelegate.tune.bench import Bench
from vkdelegate.tune.candidates import Change
from vkdelegate.tune.workloads import Layer, single

Floats = NDArray[np.float64]

_SPLITS = (1, 2, 4, 8)  # the costs carry over to the counts between
_FEWEST_LAYERS = 6  # that say enough about six costs
_SEARCH_STEPS = 1500
_WORTH_A_TILE = 0.002  # of the mean time. Each tile costs a model more pipelines to compile.


@dataclass(frozen=True)
class Kernel:
    """One of the two product kernels, with its fields in `Tuning`."""

    cooperative: bool

    @property
    def tiles_field(self) -> str:
        return "cooperative_tiles" if self.cooperative else "portable_tiles"

    @property
    def costs_field(self) -> str:
        return "cooperative_costs" if self.cooperative else "portable_costs"

    def held_to(self, target: Target, tile: ProductTile, splits: int = 1) -> Target:
        """Without folded sizes, all layers share the tile's pipelines."""
        return trials.held_to(target, self.tiles_field, tile).with_tuning(splits=(splits,))

    def serves_any_model(self, tile: ProductTile) -> bool:
        """Only those are fitted. The others would crowd out tiles that dynamic shapes need."""
        return tile.shared or not self.cooperative

    def as_run(
        self, target: Target, tile: ProductTile, b_is_k_by_n: bool = False
    ) -> ProductTile | None:
        """The tile at the size of the device's fragments, if the device can run it."""
        usable = tiles.candidates(self.held_to(target, tile), self.cooperative, b_is_k_by_n)
        return next(iter(usable), None)


class Sample(NamedTuple):
    problem: Problem
    tile: ProductTile
    splits: int
    microseconds: float


def measure(
    bench: Bench,
    target: Target,
    kernel: Kernel,
    pool: Sequence[ProductTile],
    layers: Sequence[Layer],
) -> list[Sample]:
    # Without matrix units, one kernel serves both precisions.
    mixed = not target.features.fragment
    workloads = {
        single(layer, half=kernel.cooperative or (mixed and at % 2 == 0)): layer.problem
        for at, layer in enumerate(layers)
    }
    options = {each: list(_options(target, kernel, pool, workloads[each])) for each in workloads}
    # The target itself goes first, and so gives the reference.
    jobs = {w: [target, *(kernel.held_to(target, *each) for each in options[w])] for w in options}
    return [
        Sample(workloads[workload], *option, 1e6 * seconds)
        for workload, times in bench.seconds(jobs).items()
        for option, seconds in zip(options[workload], times[1:])
        if seconds < math.inf
    ]


def fit(samples: Sequence[Sample], target: Target, kernel: Kernel) -> Change:
    """The tiles and costs under which the compiler chooses best. Empty if too little is known."""
    if len({sample.problem for sample in samples}) < _FEWEST_LAYERS:
        return {}
    model = _Model(samples, target, kernel)
    kept = list(dict.fromkeys(sample.tile for sample in samples))
    costs = np.array(astuple(getattr(target.tuning, kernel.costs_field)))
    costs = model.best_costs(kept, costs)
    # A tile goes if it is never the best, or if the costs cannot explain it, as when it spills.
    while True:
        rests = ([each for each in kept if each != tile] for tile in kept)
        usable = [rest for rest in rests if any(kernel.as_run(target, t, True) for t in rest)]
        best = min(usable, key=lambda rest: model.excess(rest, costs), default=None)
        if best is None or model.excess(best, costs) > model.excess(kept, costs) + _WORTH_A_TILE:
            break
        gains = model.excess(best, costs) < model.excess(kept, costs)
        kept, costs = best, model.best_costs(best, costs, _SEARCH_STEPS // 5 * gains)
    fitted = ProductCosts(*(float(f"{cost:.4g}") for cost in model.best_costs(kept, costs)))
    kept += filterfalse(kernel.serves_any_model, getattr(target.tuning, kernel.tiles_field))
    return {kernel.tiles_field: tuple(kept), kernel.costs_field: fitted}


def _options(
    target: Target, kernel: Kernel, pool: Sequence[ProductTile], problem: Problem
) -> Iterator[tuple[ProductTile, int]]:
    for tile in filter(kernel.serves_any_model, pool):
        if run := kernel.as_run(target, tile):
            for splits in _SPLITS:
                groups, steps = (
                    problem.tile_count(run) * splits,
                    ceil_div(problem.k, run.k * splits),
                )
                if splits == 1 or (steps > 1 and groups <= 4 * target.tuning.cores):
                    yield tile, splits


class _Model:
    """An estimate is linear in the costs, so each sample is a row of their multiples."""

    def __init__(self, samples: Sequence[Sample], target: Target, kernel: Kernel) -> None:
        problems, listed, splits, times = zip(*sorted(samples))
        as_run = {tile: kernel.as_run(target, tile) or tile for tile in listed}
        self._tiles = list(as_run)
        self._tile_numbers = np.array(list(map(self._tiles.index, listed)))
        _, self._starts, self._layers = np.unique(problems, True, True, axis=0)
        self._times = np.array(times)
        self._best = self._least_by_layer(self._times)

        def estimates(costs: Floats) -> Floats:
            held = target.with_tuning(**{kernel.costs_field: ProductCosts(*costs)})
            options = zip(problems, zip(map(as_run.__getitem__, listed), splits))
            return np.array([tiles.estimate(*each, held, kernel.cooperative) for each in options])

        count = len(fields(ProductCosts))
        self._fixed = estimates(np.zeros(count))
        self._multiples = np.array([estimates(unit) for unit in np.eye(count)]) - self._fixed
        self._launch = target.tuning.dispatch_microseconds

    def excess(self, allowed: Sequence[ProductTile], costs: Floats) -> float:
        """How much slower than its best sample a layer is, on average, as these costs choose."""
        return self._excess(self._using(allowed), costs @ self._multiples + self._fixed)

    def best_costs(
        self, allowed: Sequence[ProductTile], start: Floats, steps: int = _SEARCH_STEPS
    ) -> Floats:
        """A random search for costs that choose well, and that predict the good samples' times."""
        using, random = self._using(allowed), np.random.default_rng(0)
        good = using & (self._times < 2 * self._best)

        def misfits(estimates: Floats) -> Floats:
            return np.asarray(np.log((estimates + self._launch) / self._times)[good])

        def loss(costs: Floats) -> float:
            estimates = costs @ self._multiples + self._fixed
            return self._excess(using, estimates) + float(np.mean(np.abs(misfits(estimates)))) / 2

        best = np.maximum(start, 1e-6)
        # Another device's costs may be wrong by a large factor, which small steps would not cover.
        scaled = best * np.exp(-np.median(misfits(best @ self._multiples + self._fixed)))
        best = min(best, scaled, key=loss)
        least = loss(best)
        for step in range(steps):
            moves = random.normal(0, 0.6 if step % 2 else 0.1, len(best))
            guess = best * np.exp(moves * (random.random(len(best)) < 0.5))
            if (found := loss(guess)) < least:
                best, least = guess, found
        return best

    def _using(self, allowed: Sequence[ProductTile]) -> NDArray[np.bool_]:
        return np.take([tile in allowed for tile in self._tiles], self._tile_numbers)

    def _excess(self, using: NDArray[np.bool_], estimates: Floats) -> float:
        ranked = np.where(using, estimates, np.inf)
        # Where the costs see a tie, the slowest counts.
        chosen = np.where(ranked == self._least_by_layer(ranked), self._times / self._best, 1)
        return float(np.mean(np.log(np.maximum.reduceat(chosen, self._starts))))

    def _least_by_layer(self, values: Floats) -> Floats:
        return np.minimum.reduceat(values, self._starts)[self._layers.ravel()]
