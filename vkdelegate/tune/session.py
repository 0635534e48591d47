"""Tunes a device from start to finish, and saves what wins."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from math import inf
from typing import Any

from vkdelegate.api.inspector import WatchedCall
from vkdelegate.errors import FormatError
from vkdelegate.format.tuning import Tuning
from vkdelegate.tune import candidates, workloads
from vkdelegate.tune.bench import Bench, Budget
from vkdelegate.tune.search import Outcome, Search
from vkdelegate.tune.vetting import Vetting
from vkdelegate.tune.workloads import Layer, Workload
from vkdelegate.vk import saved_target
from vkdelegate.vk.device import Device

_MOST_OWN_LAYERS = 12
_MAY_BE_ZERO = ("most_head_weight_bytes", "least_", "free_", "most_stages_", "most_moved_")


@dataclass(frozen=True)
class Report:
    outcome: Outcome
    wrong_tiles: list[tuple[str, Any]]
    is_saved: bool
    seconds: float
    ran_out: bool


def tune(
    device: Device,
    seconds: float,
    start: Tuning | None = None,
    own: Sequence[Workload] = (),
    own_layers: Sequence[Layer] = (),
) -> Report:
    """The user's `own` workloads count for as much as all the usual ones together."""
    physical, level = device.physical, device.level
    built_in, rivals = physical.target.restricted(level), {}
    with suppress(FormatError):  # opening the device has warned of it
        if saved := saved_target.load(physical, level):
            rivals["saved"] = saved.tuning
    if start:
        rivals["start"] = candidates.fitted_to(built_in.tuning, start)
    with Budget(seconds) as budget:
        usual = list(workloads.networks(bool(built_in.features.fragment)))
        for workload in own:
            workload.importance = max(len(usual), 1) / len(own)
        layers = list(dict.fromkeys([*own_layers, *workloads.LAYERS]))
        bench, vetting = Bench(device, budget), Vetting(device, built_in, budget)
        knows_cores = bool(physical.report.cores)
        search = Search(built_in, [*own, *usual], layers, bench, vetting, budget, knows_cores)
        outcome = search.run(rivals)
    best = outcome.targets[outcome.winner]
    if best == built_in:
        saved_target.remove(physical, (level,))
    else:
        saved_target.save(physical, level, best)
    device.target = best
    return Report(outcome, vetting.wrong, best != built_in, budget.spent, budget.ran_out)


def heaviest_products(calls: Sequence[WatchedCall]) -> list[Layer]:
    """A model's products, as linear layers of the same sizes."""
    work = Counter[Layer]()
    for step in (node.step for call in calls for node in call.compute_graph().nodes):
        if step.shader.startswith(("gemm_cooperative", "gemm_portable")):
            sizes: dict[str, Any] = {info.name: info.value for info in step.push}
            work[Layer(sizes["batches"] * sizes["m"], sizes["k"], sizes["n"])] += step.flops
    return [layer for layer, _ in work.most_common(_MOST_OWN_LAYERS)]


def require_sense(value: Any, name: str = "tuning") -> None:
    """Refuses numbers that the compiler would divide by, or loop on."""
    if is_dataclass(value):
        for each in fields(value):
            require_sense(getattr(value, each.name), f"{name}.{each.name}")
    elif isinstance(value, tuple):
        if not value and name.endswith(".splits"):
            raise FormatError(f"The target's {name} cannot be empty.")
        for at, item in enumerate(value):
            require_sense(item, f"{name}[{at}]")
    elif type(value) in (int, float):
        may_be_zero = type(value) is float or name.rpartition(".")[2].startswith(_MAY_BE_ZERO)
        if not (0 < value < inf or (value == 0 and may_be_zero)):
            raise FormatError(f"The target's {name} cannot be {value}.")
