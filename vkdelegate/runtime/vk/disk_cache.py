"""Compiled pipelines on disk. Any trouble with a file counts as a miss."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def path_for(cache_id: str, identity: bytes) -> Path:
    return folder() / "pipelines" / cache_id / hashlib.sha256(identity).hexdigest()[:32]


def read(path: Path) -> bytes:
    try:
        contents = path.read_bytes()
    except OSError:
        return b""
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


def _digest(path: Path, data: bytes) -> bytes:
    """Covers the device and the pipeline too, so that a file from elsewhere does not pass."""
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + data).digest()


def folder() -> Path:
    if chosen := os.environ.get("VKDELEGATE_CACHE"):
        return Path(chosen)
    if base := os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"):
        return Path(base, "vkdelegate")
    caches = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(caches), "vkdelegate")
