"""Checks the user's `native=` and `native_sizes=`, and gives them the form of compile specs."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from vkdelegate.compiler import ladder, targets
from vkdelegate.errors import Error, ExportError

Native: TypeAlias = bool | str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
NativeSizes: TypeAlias = Iterable[int] | Mapping[str, Iterable[int]] | None

ONLY_SIZE = ""  # the name under which a plain list goes
MOST_CALLS = 1 << 14  # for one method; each takes some milliseconds to compile


def read_targets(native: Any) -> list[str]:
    """Each is a name, or JSON."""
    if native is None or isinstance(native, bool):
        return list(ladder.DEFAULT) if native else []
    given = [native] if isinstance(native, str | os.PathLike) else native
    # A set has no order, and that decides which target a device takes.
    is_listed = isinstance(given, Iterable) and not isinstance(given, Mapping | set | bytes)
    if not is_listed or not (choices := list(dict.fromkeys(map(_read_target, given)))):
        raise ExportError(f"native must be True, or a list of targets, best first, not {native!r}.")
    return choices


def _read_target(given: Any) -> str:
    if isinstance(given, str) and given in targets.NAMES:
        return given
    try:
        is_json = isinstance(given, str) and given.lstrip().startswith("{")
        data = json.loads(given if is_json else Path(given).read_bytes())
        if not isinstance(data, dict):
            raise ValueError("it is not one JSON object")
        ladder.rung(choice := json.dumps(data, separators=(",", ":")))
    except (OSError, TypeError):
        raise ExportError(
            f"native names {given!r}, which is neither a file that can be read nor a target. "
            f"Choose from {', '.join(targets.NAMES)}, or save `vkdelegate-run --describe`."
        ) from None
    except (ValueError, RecursionError, Error) as error:
        raise ExportError(
            f"native cannot use {str(given)[:200]!r} as a target or a device: {error}"
        ) from None
    return choice


def read_sizes(sizes: Any, native: list[str]) -> dict[str, list[int]]:
    if sizes is None:
        return {}
    if not native:
        raise ExportError("native_sizes says what `native` compiles. Pass native=True too.")
    by_name = sizes if isinstance(sizes, Mapping) else {ONLY_SIZE: sizes}
    try:
        found = {
            getattr(name, "__name__", name): sorted(
                set(map(operator.index, islice(numbers, MOST_CALLS + 1)))
            )
            for name, numbers in by_name.items()  # a name may be the `Dim` itself
        }
    except TypeError:
        found = {}
    if not found or not all(isinstance(name, str) and found[name] for name in found):
        raise ExportError(
            "native_sizes must be a list of integers, or such lists by the names of dynamic sizes, "
            f"as in {{'batch': [1, 8], 'length': range(1, 129)}}, not {sizes!r}."
        )
    return found
