"""What is worth trying: all that any built-in target chooses, and some values around that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, TypeAlias

from vkdelegate.check.trials import TILE_LISTS
from vkdelegate.compiler.targets import FAMILIES
from vkdelegate.format.tuning import (
    MEDIUM_TILES,
    SMALL_TILES,
    UNSHARED_TILES,
    ProductTile,
    ProjectionLayout,
    Tuning,
)

Change: TypeAlias = dict[str, Any]  # new values for fields of `Tuning`

# These describe the device, and together they keep a submission within its watchdog's limit.
_DEVICE_FIELDS = ("cores", "work_per_core_and_submission")
# Workloads that return only a sample say nothing of these, or gain from them only at a risk.
_UNSCALED = ("least_lent_bytes", "most_moved_bytes", "registers_per_core", "cache_line_bytes")


def _rows(kind: Any, table: str) -> tuple[Any, ...]:
    return tuple(kind(*map(int, row.split(","))) for row in table.split())


_MORE_TILES = {
    "cooperative_tiles": _rows(
        ProductTile,
        """128,128,32,2,2  128,128,64,2,4  128,64,32,2,2  64,128,64,2,2  64,64,128,2,2,2
        64,64,32,2,2  64,32,128,2,1,2""",
    ),
    "portable_tiles": (*MEDIUM_TILES, *SMALL_TILES, *UNSHARED_TILES),
}
_LAYOUTS = _rows(
    ProjectionLayout,
    """64,32,4  128,16,2  128,32,1  128,32,2  128,64,2  128,128,2  256,16,2  256,32,1  256,32,4
    256,64,1  512,32,2""",
)


def fitted_to(device: Tuning, other: Tuning) -> Tuning:
    """Another device's tuning, with this one's size and watchdog."""
    return replace(other, **{name: getattr(device, name) for name in _DEVICE_FIELDS})


def built_in_tunings(device: Tuning) -> list[Tuning]:
    return list(dict.fromkeys(fitted_to(device, each.tuning) for each in FAMILIES.values()))


def tiles(known: Sequence[Tuning]) -> dict[str, list[Any]]:
    """For each list of tiles, all that might go in it."""
    found = {name: [tile for each in known for tile in getattr(each, name)] for name in TILE_LISTS}
    return {name: list(dict.fromkeys([*found[name], *_MORE_TILES.get(name, ())])) for name in found}


def core_counts(base: Tuning) -> list[Change]:
    """For a device that does not say how many it has. A submission's work stays the same."""
    work = base.cores * base.work_per_core_and_submission
    counts = (max(base.cores // 2, 1), 2 * base.cores, 4 * base.cores, 8 * base.cores)
    return [{"cores": count, "work_per_core_and_submission": work / count} for count in counts]


def alternatives(
    base: Tuning, known: Sequence[Tuning], settled: Sequence[str]
) -> list[list[Change]]:
    """For each field, the other values to try."""
    groups = []
    for name in (each.name for each in fields(Tuning)):
        own, values = getattr(base, name), [getattr(each, name) for each in known]
        if name == "projection_layout":
            values += _LAYOUTS
        elif isinstance(own, bool):
            values.append(not own)
        elif isinstance(own, int) and name not in _UNSCALED:
            values += [max(own // 2, 1), 2 * own]
        elif name.endswith("attention_tiles"):  # the first that suits is taken
            values += [own[start:] for start in range(1, len(own))]
        elif name in ("half_tiles", "dot_tiles"):  # that arithmetic may be no faster
            values.append(())
        if name not in (*_DEVICE_FIELDS, *settled):
            groups.append([{name: value} for value in dict.fromkeys(values) if value != own])
    return groups
