"""Fits the costs in `vkdelegate/format/tuning.py` to the times that `benchmarks.tune` wrote.

python -m benchmarks.fit_tiles fp16 tiles.json CORES
"""

from __future__ import annotations

import json
import sys
from collections.abc import Collection
from dataclasses import astuple, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vkdelegate.format.target import Target
from vkdelegate.format.tuning import ProductCosts, ProductTile, Tuning
from vkdelegate.kernels import tiles
from vkdelegate.kernels.tiles import Problem

Floats = NDArray[np.float64]

SEARCH_STEPS = 3000
SUBGROUP_SIZE = 32


class Trials:
    """An estimate is linear in the costs, so each trial is a row of their multiples."""

    def __init__(self, path: Path, cooperative: bool, cores: int) -> None:
        layers, problems, sizes, splits, times = zip(*json.loads(path.read_text()), strict=True)
        device = Target().with_features(subgroup_size=SUBGROUP_SIZE).with_tuning(cores=cores)
        self.tiles = [ProductTile(*each) for each in sizes]
        self.times = np.array(times)
        self.layers = np.unique(layers, axis=0, return_inverse=True)[1].ravel()
        self.best = self._least_by_layer(self.times)

        def estimates(costs: Floats) -> list[float]:
            both = dict.fromkeys(("cooperative_costs", "portable_costs"), ProductCosts(*costs))
            target = device.with_tuning(**both)
            return [
                tiles.estimate(Problem(*problem), option, target, cooperative)
                for problem, option in zip(problems, zip(self.tiles, splits))
            ]

        count = len(fields(ProductCosts))
        self._fixed = np.array(estimates(np.zeros(count)))
        self._multiples = np.array([estimates(unit) for unit in np.eye(count)]) - self._fixed

    def estimates(self, costs: Floats) -> Floats:
        return costs @ self._multiples + self._fixed

    def using(self, allowed: Collection[ProductTile]) -> NDArray[np.bool_]:
        return np.array([tile in allowed for tile in self.tiles])

    def excess(self, allowed: NDArray[np.bool_], estimates: Floats) -> float:
        """How much slower than its best trial a layer is, on average, if chosen by these."""
        ranked = np.where(allowed, estimates, np.inf)
        is_chosen = ranked == self._least_by_layer(ranked)
        return float(np.mean(np.log(self.times / self.best)[is_chosen]))

    def _least_by_layer(self, values: Floats) -> Floats:
        least = np.full(self.layers.max() + 1, np.inf)
        np.minimum.at(least, self.layers, values)
        return least[self.layers]


def fitted(trials: Trials, allowed: NDArray[np.bool_], costs: ProductCosts) -> Floats:
    """A random search for costs that choose well, and that also predict the good trials' times."""
    good, random = allowed & (trials.times < 2 * trials.best), np.random.default_rng(0)

    def loss(guess: Floats) -> float:
        estimates = trials.estimates(guess)
        misfit = np.log((estimates + Tuning.dispatch_microseconds) / trials.times)[good]
        return trials.excess(allowed, estimates) + float(np.sqrt(np.mean(misfit**2)))

    best = np.array(astuple(costs))
    for _ in range(SEARCH_STEPS):
        best = min(best, best * np.exp(random.normal(0, 0.15, len(best))), key=loss)
    return best


def main(precision: str, path: str, cores: str) -> None:
    cooperative = precision == "fp16"
    trials = Trials(Path(path), cooperative, int(cores))
    costs = Tuning.cooperative_costs if cooperative else Tuning.portable_costs
    present = set(Tuning.cooperative_tiles if cooperative else Tuning.portable_tiles)
    allowed = trials.using(present)
    print("Mean excess over the best time, with a perfect choice:")
    print(f"{trials.excess(allowed, trials.times):6.1%} today's tiles")
    changes = [
        (trials.excess(trials.using(present ^ {t}), trials.times), t) for t in set(trials.tiles)
    ]
    for excess, tile in sorted(changes):
        print(f"{excess:6.1%} {'without' if tile in present else 'with'} {astuple(tile)}")
    print("With a choice by estimates:")
    for each in (np.array(astuple(costs)), fitted(trials, allowed, costs)):
        print(
            f"{trials.excess(allowed, trials.estimates(each)):6.1%} costs {each.round(4).tolist()}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
