"""Checks a device, and works out what avoids each failure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from vkdelegate.check import trials
from vkdelegate.check.cases import CASES
from vkdelegate.check.table import Case
from vkdelegate.check.trials import Trial
from vkdelegate.errors import InputError
from vkdelegate.format.target import LEVELS
from vkdelegate.vk.device import Device


@dataclass(frozen=True)
class Findings:
    trials: list[Trial]

    @property
    def failures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.problem]

    @property
    def setting(self) -> str:
        """The mildest one under which nothing failed, if something did and there is one."""
        return _setting(self.trials, self.failures) if self.failures else ""

    def remedy(self, failure: Trial) -> str:
        case = failure.case
        relatives = [trial for trial in self.trials if trial.case is case]
        if setting := _setting(relatives, [trial for trial in relatives if trial.problem]):
            return f"set {setting}"
        if any(trial.tile and not trial.problem for trial in relatives):
            return "run `vkdelegate tune`, which leaves out the tiles that are wrong"
        if not case.finite:
            return "keep infinity and NaN out of the model's values"
        in_fp32 = [t for t in self.trials if t.case.draw is case.draw and not t.case.half]
        if in_fp32 and not any(trial.problem for trial in in_fp32):
            return "export with precision='fp32'"
        return (
            f"export with block=[{failure.op!r}], or choose another device with VKDELEGATE_DEVICE"
        )


def select(words: Sequence[str]) -> list[Case]:
    """The cases that have one of these in their name or family, or all if none is given."""
    found = {word: [c for c in CASES if word in f"{c.family} {c.name}"] for word in words}
    for word, cases in found.items():
        if not cases:
            families = ", ".join(sorted({case.family for case in CASES}))
            raise InputError(f"No check has {word!r} in its name. The families are {families}.")
    return [case for case in CASES if not words or any(case in each for each in found.values())]


def check(device: Device, cases: Sequence[Case], quick: bool = False) -> Findings:
    """With `quick`, a case takes only the path that the device prefers, unless it fails there."""
    done = trials.plan(cases, device.target, LEVELS[:1] if quick else LEVELS, tiles=not quick)
    trials.run(done, device)
    if quick:
        failed = [trial.case for trial in done if trial.problem]
        others = trials.plan(failed, device.target, LEVELS[1:], tiles=False)
        trials.run(others, device)
        done += others
    return Findings(done)


def _setting(tried: Sequence[Trial], failures: Sequence[Trial]) -> str:
    for level in LEVELS[1:]:
        if any(level in t.levels for t in tried) and not any(level in t.levels for t in failures):
            return f"VKDELEGATE_FEATURES={level}"
    return ""
