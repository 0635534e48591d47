"""The bytes of a model or data file: memory-mapped from a path, or given directly."""

from __future__ import annotations

import errno
import mmap
import os
import stat
import sys
from typing import TypeAlias

from vkdelegate.errors import FormatError, OutOfMemoryError

PathOrBytes: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview"

# Windows lets nobody replace or delete a file that is mapped, so there only huge ones are.
_LARGEST_COPY = 1 << 31 if sys.platform == "win32" else 0


class Source:
    """Read-only bytes, with the name that messages use for them."""

    def __init__(self, given: PathOrBytes) -> None:
        self.path: str | None = None
        if isinstance(given, (bytes, bytearray, memoryview)):
            self.name = "<bytes>"
            try:
                self.data = memoryview(bytes(given))  # a copy only of what the caller could change
            except ValueError:
                raise FormatError("The memoryview was released. Pass one that is not.") from None
        elif isinstance(given, (str, os.PathLike)):
            self.name = os.fsdecode(given)
            self.data, self._status = _map(self.name)
            self.path = os.path.abspath(self.name)
        else:
            raise FormatError(
                f"Expected a file's path or its bytes, but got {type(given).__name__}. "
                "For an ExecuTorch program, pass its `.buffer`."
            )

    def reference(self) -> str | bytes:
        """What opens this source again, in any process and working directory."""
        return self.path if self.path is not None else bytes(self.data)

    def damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self.name} is damaged: {cause}. Copy or export it again.")

    def slice(self, start: int, size: int) -> memoryview:
        if start + size > len(self.data):
            raise self.damaged(f"it is cut short at {len(self.data)} bytes of {start + size}")
        return self.data[start : start + size]

    def check_unchanged(self) -> None:
        """Refuses a file that was rewritten in place: its mapping now shows other bytes."""
        if self.path is None or not isinstance(self.data.obj, mmap.mmap):
            return
        try:
            now = os.stat(self.path)
        except OSError:
            return  # a removed file stays mapped
        then = self._status
        same_contents = (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)
        if os.path.samestat(now, then) and not same_contents:
            raise FormatError(f"{self.name} was overwritten after it was loaded. Load it again.")


def _map(path: str) -> tuple[memoryview, os.stat_result]:
    try:
        # Opening a pipe would otherwise wait for a writer.
        flags = getattr(os, "O_NONBLOCK", 0)
        with open(path, "rb", opener=lambda name, mode: os.open(name, mode | flags)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise FormatError(f"{path} is not a regular file. Read it and pass its bytes.")
            if status.st_size == 0:
                raise FormatError(f"{path} is empty. Copy or export it again.")
            if status.st_size <= _LARGEST_COPY:
                return memoryview(file.read()), status
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), status
    except (OSError, ValueError, MemoryError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            raise OutOfMemoryError(f"The process has no address space left for {path}.") from None
        cause = getattr(error, "strerror", None) or error
        raise FormatError(f"Cannot read {path}: {cause}. Check the path.") from None
