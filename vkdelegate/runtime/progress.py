"""A progress bar for loading weights. It shows only on a terminal, and only if that takes long."""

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
    def __init__(self, total_bytes: int) -> None:
        self._total, self._done = max(total_bytes, 1), 0
        self._next_draw = monotonic() + _QUIET_SECONDS
        self._width = 0  # of what is on the screen

    def advance(self, size: int) -> None:
        self._done = min(self._done + size, self._total)
        if monotonic() >= self._next_draw:
            self._next_draw = monotonic() + _REDRAW_SECONDS
            bar = ("#" * (_BAR_WIDTH * self._done // self._total)).ljust(_BAR_WIDTH, "-")
            line = f"Loading weights [{bar}] {self._done >> 20:,} of {self._total >> 20:,} MiB"
            self._width = len(line)
            _show(f"\r{line}")

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            _show(f"\r{' ' * self._width}\r")


def _show(text: str) -> None:
    with suppress(AttributeError, OSError, ValueError):  # the stream may be absent or closed
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            print(text, end="", file=sys.stderr, flush=True)
