"""Tries tiles and whole tunings on the cases of `vkdelegate check`, whose answers are NumPy's."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vkdelegate.check import trials
from vkdelegate.check.cases import CASES
from vkdelegate.check.table import Case
from vkdelegate.errors import DeviceError, UnsupportedError
from vkdelegate.format.executable import Executable
from vkdelegate.format.target import Target
from vkdelegate.format.tuning import Tuning
from vkdelegate.tune.bench import Budget
from vkdelegate.vk.device import Device

_BATCH = 2 * (os.cpu_count() or 1)  # of tiles, whose pipelines are compiled together


class Vetting:
    """A built-in tile is sound until it is found wrong, and any other once it is found right."""

    def __init__(self, device: Device, built_in: Target, budget: Budget) -> None:
        self._device, self._built_in, self._budget = device, built_in, budget
        self._sketches = {case: case.sketch() for case in CASES}
        self._verdicts: dict[Hashable, bool] = {}
        self.sound = {name: list(getattr(built_in.tuning, name)) for name in trials.TILE_LISTS}
        self.wrong: list[tuple[str, Any]] = []

    def try_tiles(self, candidates: Mapping[str, Sequence[Any]]) -> None:
        runs = dict(pair for each in candidates.items() for pair in self._runs(*each).items())
        waiting = sorted(runs, key=lambda each: each[1] not in self.sound[each[0]])
        for start in range(0, len(waiting), _BATCH):
            batch = waiting[start : start + _BATCH]
            if not self._budget.has_time():
                return
            self._compile([each for key in batch for each in runs[key].values()])
            for name, tile in batch:
                if not self._passes(runs[name, tile]):
                    self.wrong.append((name, tile))
                    self.sound[name] = [each for each in self.sound[name] if each != tile]
                elif tile not in self.sound[name]:
                    self.sound[name].append(tile)

    def cleaned(self, tuning: Tuning) -> Tuning:
        """With only sound tiles. A list that loses all its own gets every sound one."""
        lists: dict[str, Any] = {}
        for name, sound in self.sound.items():
            if own := getattr(tuning, name):
                kept = [tile for tile in own if tile in sound] or sound
                lists[name] = tuple(kept or getattr(self._built_in.tuning, name))
        return replace(tuning, **lists)

    def accepts(self, target: Target) -> bool:
        """Whether every case runs, and is right wherever the built-in target is."""
        pairs = {
            case: (self._plan(case, target), self._plan(case, self._built_in)) for case in CASES
        }
        if any(own is None and usual is not None for own, usual in pairs.values()):
            return False
        changed = {
            case: (own, usual)
            for case, (own, usual) in pairs.items()
            if own and usual and trials.identity(own) != trials.identity(usual)
        }
        self._compile([own for own, _ in changed.values()])
        return all(
            self._passes({case: own}) or not self._passes({case: usual})
            for case, (own, usual) in changed.items()
        )

    def _runs(
        self, name: str, tiles: Sequence[Any]
    ) -> dict[tuple[str, Any], dict[Case, Executable]]:
        """Each tile that the device can run, with the cases that depend on its list."""
        found: dict[tuple[str, Any], dict[Case, Executable]] = {}
        for case in (each for each in CASES if each.tiled):
            *held, without = (
                self._plan(case, trials.held_to(self._built_in, name, *only))
                for only in (*zip(tiles), ())
            )
            for tile, executable in zip(tiles, held):
                if executable and trials.identity(executable) != (
                    without and trials.identity(without)
                ):
                    found.setdefault((name, tile), {})[case] = executable
        return found

    def _plan(self, case: Case, target: Target) -> Executable | None:
        try:
            return trials.compile_sketch(self._sketches[case], trials.adapted(target, case))
        except UnsupportedError:
            return None

    def _compile(self, executables: Sequence[Executable]) -> None:
        with suppress(DeviceError):  # the case that is at fault meets it again
            self._device.pipelines.get(trials.pipelines(executables))

    def _passes(self, runs: Mapping[Case, Executable]) -> bool:
        for case, executable in runs.items():
            key = case, trials.identity(executable)
            if key not in self._verdicts:
                _, problem = trials.judge(self._sketches[case], executable, self._device)
                self._device.check()  # a lost device says nothing of the tiles that follow
                self._verdicts[key] = not problem
            if not self._verdicts[key]:
                return False
        return True
