"""The fitting and the search, against a simulated GPU whose costs no target knows."""

import math
from dataclasses import replace

import numpy as np
import pytest

from vkdelegate.compiler import targets
from vkdelegate.format.tuning import OWN_WEIGHT_TILES, ProductCosts, Tuning
from vkdelegate.kernels import tiles
from vkdelegate.tune import candidates, products, workloads
from vkdelegate.tune.bench import Budget, _compile
from vkdelegate.tune.products import Kernel, Sample
from vkdelegate.tune.search import Search, badness
from vkdelegate.tune.workloads import LAYERS, Layer, Workload

DEVICE = targets.named("nvidia").with_features(max_invocations=1024).with_tuning(cores=40)
TRUE_COSTS = ProductCosts(0.1, 9.0, 0.09, 2.5, 0.05, 6.0)
TRUTH = DEVICE.with_tuning(cooperative_costs=TRUE_COSTS, portable_costs=TRUE_COSTS)
POOLS = candidates.tiles([DEVICE.tuning, *candidates.built_in_tunings(DEVICE.tuning)])
UNSEEN = [Layer(*each).problem for each in ((300, 640, 640), (40, 4096, 512), (9000, 128, 384))]


def true_microseconds(problem, option, cooperative):
    spills = 5 if option[0].m * option[0].n >= 128 * 128 else 1
    return 3 + spills * tiles.estimate(problem, option, TRUTH, cooperative)


def chosen_microseconds(problem, target, cooperative):
    return true_microseconds(
        problem, tiles.choose(problem, target, cooperative, False), cooperative
    )


def samples_of(kernel, layers):
    noise = np.random.default_rng(1)
    return [
        Sample(p, *option, true_microseconds(p, option, kernel.cooperative) * noise.normal(1, 0.02))
        for p in (layer.problem for layer in layers)
        for option in products._options(DEVICE, kernel, POOLS[kernel.tiles_field], p)
    ]


@pytest.mark.parametrize("kernel", [Kernel(True), Kernel(False)], ids=str)
def test_fitted_costs_choose_nearly_as_well_as_knowing_every_time(kernel):
    change = products.fit(samples_of(kernel, LAYERS), DEVICE, kernel)

    def excess(target):
        ratios = []
        for p in (*UNSEEN, *(layer.problem for layer in LAYERS)):
            options = products._options(DEVICE, kernel, POOLS[kernel.tiles_field], p)
            best = min(true_microseconds(p, each, kernel.cooperative) for each in options)
            ratios.append(chosen_microseconds(p, target, kernel.cooperative) / best)
        return np.mean(np.log(ratios))

    assert excess(DEVICE.with_tuning(**change)) < 0.03 < 0.2 < excess(DEVICE)
    fitted = list(filter(kernel.serves_any_model, change[kernel.tiles_field]))
    assert all(tile.m * tile.n < 128 * 128 for tile in fitted)
    assert change[kernel.tiles_field][len(fitted) :] == OWN_WEIGHT_TILES * kernel.cooperative


def test_too_few_layers_change_nothing():
    assert products.fit(samples_of(Kernel(False), LAYERS[:3]), DEVICE, Kernel(False)) == {}


class Simulation:
    """Stands for both the bench and the vetting."""

    def __init__(self, time_of, refused=lambda tuning: False):
        self.time_of, self.refused, self.sound = time_of, refused, POOLS
        self.noise = np.random.default_rng(0)

    def seconds(self, jobs, rounds=5):
        return {
            workload: [self.time_of(workload, t) * self.noise.normal(1, 0.002) for t in given]
            for workload, given in jobs.items()
        }

    def try_tiles(self, tiles):
        pass

    def cleaned(self, tuning):
        return tuning

    def accepts(self, target):
        return not self.refused(target.tuning)


@pytest.fixture
def search(monkeypatch):
    """A workload's inputs are its products here."""

    def single(layer, half):
        return Workload("", half, {}, [layer.problem])

    monkeypatch.setattr(products, "single", single)
    monkeypatch.setattr(products, "_SEARCH_STEPS", 300)
    suite = [Workload(str(half), half, {}, UNSEEN) for half in (True, False)]

    def run(simulation, start, layers=LAYERS[:12]):
        rivals = {"start": candidates.fitted_to(DEVICE.tuning, start)}
        return Search(DEVICE, suite, layers, simulation, simulation, Budget(1e6)).run(rivals)

    return run


def products_time(workload, target):
    return sum(chosen_microseconds(p, target, workload.graph) for p in workload.inputs) / 1e6


def test_the_search_finds_tiles_and_thresholds_from_another_vendors_target(search):
    def time_of(workload, target):
        return products_time(workload, target) * (0.9 if target.tuning.most_held_quads > 8 else 1)

    outcome = search(Simulation(time_of), targets.named("mali").tuning)
    assert outcome.winner == "tuned"
    assert all(t["tuned"] < 0.9 * min(t["built-in"], t["start"]) for t in outcome.seconds.values())
    tuning = outcome.targets["tuned"].tuning
    assert tuning.most_held_quads == 16
    assert (tuning.cores, tuning.work_per_core_and_submission) == (40, 4e9)


@pytest.mark.parametrize("name", targets.NAMES)
def test_nothing_slower_than_the_built_in_target_wins(search, name):
    def time_of(workload, target):
        return 1.0 if target == DEVICE else 1.04

    outcome = search(Simulation(time_of), targets.named(name).tuning, layers=())
    assert outcome.targets[outcome.winner] == DEVICE


def test_changes_that_hurt_together_are_not_kept(search):
    def time_of(workload, target):
        changes = (target.tuning.most_held_quads > 8) + (target.tuning.most_cache_splits > 8)
        return (1, 0.9, 1.2)[changes]

    outcome = search(Simulation(time_of), Tuning(), layers=())
    assert all(t[outcome.winner] < 1.01 for t in outcome.seconds.values())


def test_a_faster_target_that_is_wrong_does_not_win(search):
    def is_odd(tuning):
        return tuning.most_held_quads > 8

    simulation = Simulation(lambda _, target: 0.5 if is_odd(target.tuning) else 1, refused=is_odd)
    assert search(simulation, replace(Tuning(), most_held_quads=16), ()).winner == "built-in"


def test_a_loss_outweighs_a_gain_and_a_failure_outweighs_all():
    one, other = (Workload(name, None, {}) for name in "ab")
    assert badness({one: [1, 0.9], other: [1, 1.08]}, 1) > 0
    assert badness({one: [1, 0.5], other: [1, 1.08]}, 1) < 0
    assert badness({one: [1, 0.1], other: [1, math.inf]}, 1) == math.inf
    assert badness({one: [math.inf, 5]}, 1) < 0
    assert badness({one: [1, 0.99], other: [math.inf, math.inf]}, 1) == 0


def test_every_built_in_choice_is_a_candidate():
    base = DEVICE.tuning
    known = candidates.built_in_tunings(base)
    tried = [change for group in candidates.alternatives(base, known, ()) for change in group]
    for family in targets.FAMILIES.values():
        for name, value in vars(candidates.fitted_to(base, family.tuning)).items():
            assert value == getattr(base, name) or {name: value} in tried


def test_a_guess_of_the_cores_never_lengthens_a_submission():
    for change in candidates.core_counts(DEVICE.tuning):
        assert change["cores"] * change["work_per_core_and_submission"] == pytest.approx(40 * 4e9)


def test_the_usual_workloads_compile_and_reach_the_kernels_that_are_tuned():
    compiled = [_compile(each, DEVICE) for each in workloads.networks(has_matrix_units=False)]
    shaders = {d.kernel.split()[0].split(".")[0] for each in compiled for d in each.dispatches}
    attention = {f"attention_{kind}" for kind in ("cached", "cooperative", "portable")}
    assert {"gemm_cooperative", "gemm_portable", "projection", "normalize"} | attention <= shaders
