"""Text for people: tables, and colour where a terminal shows it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TextIO

from vkdelegate.errors import plain


def styled(text: str, style: str, stream: TextIO) -> str:
    wanted = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{style}m{text}\x1b[0m" if wanted else text


def print_table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[plain(str(cell)) for cell in row] for row in [heading, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells)]
    first, *rest = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    print(styled(first, "1", sys.stdout), *rest, sep="\n")


def byte_size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"
