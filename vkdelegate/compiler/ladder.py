"""The targets that a file is compiled for ahead of time, and which devices may use each.

A device gets no more from a stored target than `targets.judge` would let it use.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict

from vkdelegate.compiler import targets
from vkdelegate.compiler.targets import FAMILIES, QUIRKS, Family
from vkdelegate.errors import FormatError
from vkdelegate.format.device_needs import Condition, Pattern
from vkdelegate.format.device_report import DeviceReport, Driver
from vkdelegate.format.native import Rung
from vkdelegate.format.target import FAULTS, Features, Quirk, Target, read_json

DEFAULT = ("nvidia", "common", "baseline")


def rung(choice: str) -> Rung:
    """An empty one, for a target's name, or for the JSON of a target or of a device's report."""
    if not choice.startswith("{"):
        target, family = targets.named(choice), choice
    elif "vendor" in json.loads(choice):
        target, family, _ = targets.judge(read_json(DeviceReport, choice, "device"))
    else:
        target, family = Target.from_json(choice), ""
    _check_limits(target.features)
    conditions = [*_for_quirks(target), *_for_features(target.features)]
    if family in FAMILIES:
        conditions.insert(0, Condition(f"it is for the {family} family", FAMILIES[family].includes))
    return Rung(target, tuple(conditions))


def _check_limits(features: Features) -> None:
    for name, least in asdict(Features()).items():
        bits = 64 if name in ("max_binding_bytes", "max_allocation_bytes") else 32
        if type(least) is int and not least <= getattr(features, name) < 1 << bits:
            raise FormatError(f"No Vulkan 1.1 device has a {name} of {getattr(features, name)}.")


def _for_quirks(target: Target) -> Iterator[Condition]:
    has_matrices = target.features.fragment or target.features.int8_fragment
    harmful = FAULTS | {Quirk.LOCKSTEP_SUBGROUPS} if has_matrices else FAULTS
    for quirk, devices in QUIRKS.items():
        if quirk in target.quirks:
            yield Condition(f"it is for drivers with the quirk {quirk.value}", needs=devices)
        elif quirk in harmful:
            yield Condition(f"it does not allow for the quirk {quirk.value}", when=devices)


def _for_features(features: Features) -> Iterator[Condition]:
    if features.subgroup_size:
        full = Pattern(can_require_full=True), *_members(lambda family: family.has_one_width)
        yield Condition("the driver cannot promise that subgroups are full", full)
        yield Condition(
            "Metal may run narrower subgroups than MoltenVK reports",
            needs=FAMILIES["apple"].includes,
            when=(Pattern(driver=Driver.MOLTENVK),),
        )
    if features.fragment or features.int8_fragment:
        trusted = _members(lambda family: not family.matrix_objection)
        yield Condition("matrix units are not used on this kind of GPU", trusted)


def _members(is_wanted: Callable[[Family], bool]) -> tuple[Pattern, ...]:
    return tuple(
        each for family in filter(is_wanted, FAMILIES.values()) for each in family.includes
    )
