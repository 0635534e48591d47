"""Compiled pipelines on disk. Any trouble with a file counts as a miss."""

from __future__ import annotations

import hashlib
import itertools
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_MOST_BYTES = 512 << 20
_SMALLEST_FILE_BYTES = 32 << 10  # counting files as at least this also bounds their number
_WRITES_BETWEEN_PRUNINGS = 512

_writes = itertools.count()


def path_for(cache_id: str, identity: bytes) -> Path:
    return folder() / "pipelines" / cache_id / hashlib.sha256(identity).hexdigest()[:32]


def read(path: Path) -> bytes:
    try:
        contents = path.read_bytes() if path.is_file() else b""
    except OSError:
        return b""
    with suppress(OSError):
        os.utime(path)  # the files that were used longest ago go first
    # Drivers are known to crash on damaged cache data.
    digest, data = contents[:_DIGEST_BYTES], contents[_DIGEST_BYTES:]
    return data if digest == _digest(path, data) else b""


def write(path: Path, data: bytes) -> None:
    draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(path, data) + data)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
    if next(_writes) % _WRITES_BETWEEN_PRUNINGS == 0:
        prune()


def prune() -> None:
    """Keeps the most recently used pipelines of all devices, up to the size limit."""
    files = []
    with suppress(OSError):
        for path in (folder() / "pipelines").glob(f"*/{'[0-9a-f]' * 32}*"):
            with suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime_ns, max(status.st_size, _SMALLEST_FILE_BYTES), path))
    room = _MOST_BYTES
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                path.unlink()


def _digest(path: Path, data: bytes) -> bytes:
    """Covers the device and the pipeline too, so that a file from elsewhere does not pass."""
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + data).digest()


def folder() -> Path:
    """For a user without a home, a place where nothing can be read or written."""
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    caches = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    chosen = os.environ.get("VKDELEGATE_CACHE") or Path(caches or usual, "vkdelegate")
    try:
        return Path(chosen).expanduser()
    except RuntimeError:
        return Path(os.devnull)
