"""The targets that a file is compiled for ahead of time, and which devices may use each."""

from __future__ import annotations

import json

from vkdelegate.compiler import targets
from vkdelegate.format.device_needs import Condition, Pattern
from vkdelegate.format.device_report import DeviceReport, Driver, Vendor
from vkdelegate.format.native import Rung
from vkdelegate.format.target import Quirk, Target, _parse

DEFAULT = ("nvidia", "baseline")

_LLVMPIPE = (Pattern(name_prefix="llvmpipe"),)
_QUIRKS = {
    Quirk.LOCKSTEP_SUBGROUPS: _LLVMPIPE,
    Quirk.PACKS_HALVES_EXACTLY: (Pattern(driver=Driver.NVIDIA),),
}


def rung(choice: str) -> Rung:
    """An empty one, for a target's name, or the JSON of a target or of a device."""
    if not choice.startswith("{"):
        target = targets.named(choice)
    elif "vendor" in json.loads(choice):
        target = targets.judge(_parse(DeviceReport, json.loads(choice), "device")).target
    else:
        target = Target.from_json(choice)
    conditions = [
        Condition(f"its driver is not known for {q.value}", _QUIRKS[q])
        for q in sorted(target.quirks)
    ]
    if choice == "nvidia":
        conditions.append(Condition("it is for NVIDIA", (Pattern(Vendor.NVIDIA),)))
    return Rung(target, tuple(conditions))
