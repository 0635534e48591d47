"""A progress bar. It shows only on a terminal, and only if the work takes long."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from time import monotonic
from typing import TypeVar

_Self = TypeVar("_Self")

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1
_BAR_WIDTH = 24


class Progress:
    """It counts in units of `unit_size`, which `unit` names."""

    def __init__(self, doing: str, total: int, unit: str = "", unit_size: int = 1) -> None:
        self.doing, self._unit, self._unit_size = doing, unit, unit_size
        self._total, self._done = max(total, 1), 0
        self._next_draw = monotonic() + _QUIET_SECONDS
        self._width = 0  # of what is on the screen

    def advance(self, size: int) -> None:
        self._done = min(self._done + size, self._total)
        if monotonic() >= self._next_draw:
            self._next_draw = monotonic() + _REDRAW_SECONDS
            bar = ("#" * (_BAR_WIDTH * self._done // self._total)).ljust(_BAR_WIDTH, "-")
            done, total = self._done // self._unit_size, self._total // self._unit_size
            line = f"{self.doing} [{bar}] {done:,} of {total:,} {self._unit}".rstrip()
            self._width = max(len(line), self._width)
            _show(f"\r{line.ljust(self._width)}")

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            _show(f"\r{' ' * self._width}\r")


def _show(text: str) -> None:
    with suppress(AttributeError, OSError, ValueError):  # the stream may be absent or closed
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            print(text, end="", file=sys.stderr, flush=True)
