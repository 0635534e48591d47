"""Text for people: tables, colour where a terminal shows it, and streams that may fail."""

from __future__ import annotations

import io
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO

from vkdelegate.errors import Error, plain

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ReaderGone(Error):
    """Whatever reads standard output has seen enough, as `head` does."""


class _Collected(io.StringIO):
    def __init__(self, destination: TextIO | None) -> None:
        super().__init__()
        self._destination = destination

    def isatty(self) -> bool:
        return self._destination is not None and self._destination.isatty()

    def flush(self) -> None:
        text = self.getvalue()
        self.truncate(self.seek(0))
        try:
            _write(text, self._destination)
        except BrokenPipeError:
            raise ReaderGone from None
        except OSError as error:
            raise Error(f"Cannot write to standard output: {error.strerror}.") from None


@contextmanager
def collected_output() -> Iterator[None]:
    """Holds what is printed until a flush, so that a failure to write is known as such."""
    collected = _Collected(sys.stdout)
    try:
        with redirect_stdout(collected):
            yield
    finally:
        collected.flush()


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows them without the line of our source that they come from."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_note(f"warning: {message}")
        yield


def print_error(error: Error) -> None:
    if sys.stderr is not None:
        with suppress(OSError):
            _write(f"{styled('error:', '1;31', sys.stderr)} {error}\n", sys.stderr)


def print_note(text: str, end: str = "\n") -> None:
    """For what is no part of the result."""
    with suppress(OSError):
        _write(harmless(text) + end, sys.stderr)


def harmless(text: str) -> str:
    """Spells out the characters that could drive a terminal, but keeps the text's layout."""
    return _CONTROLS.sub(lambda found: plain(found[0]), text)


def _write(text: str, stream: TextIO | None) -> None:
    """A stream is None if the process started with it closed."""
    if stream is None or not text:
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes it at exit
        raise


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
