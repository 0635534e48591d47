"""Files that travel with a model, such as its tokenizer: one ZIP archive among the named data."""

from __future__ import annotations

import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from vkdelegate.errors import ExportError
from vkdelegate.format.source import Source

_PREFIX = "vkdelegate.files/"
_MOST_BYTES = 1 << 28  # of all files together, unpacked
# Whoever writes such a name under a folder stays inside it.
_NAME = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")


def key(packed: bytes | memoryview) -> str:
    """It is a checksum too: ZIP's own leave out the list of files."""
    return _PREFIX + hashlib.sha256(packed).hexdigest()[:16]


def pack(files: Any) -> bytes:
    """The same files always give the same bytes."""
    if not isinstance(files, Mapping) or not all(
        isinstance(name, str) and isinstance(data, bytes) for name, data in files.items()
    ):
        raise ExportError("files must be a dict from names to bytes.")
    if fault := _fault({name: len(data) for name, data in files.items()}):
        raise ExportError(f"Cannot store these files: {fault}.")
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    return packed.getvalue()


class Attachments(Mapping[str, bytes]):
    """Each file is unpacked when it is asked for."""

    def __init__(self, source: Source, named_data: Mapping[str, memoryview]) -> None:
        self._source = source
        found = next((name for name in named_data if name.startswith(_PREFIX)), None)
        packed = pack({}) if found is None else named_data[found]
        if found not in (None, key(packed)):
            raise source.damaged("the files that it carries do not match their checksum")
        with self._reading():
            self._archive = zipfile.ZipFile(io.BytesIO(packed))
        self.sizes = {each.filename: each.file_size for each in self._archive.infolist()}
        if fault := _fault(self.sizes):
            raise source.damaged(f"among the files that it carries, {fault}")

    def __getitem__(self, name: str) -> bytes:
        size = self.sizes[name]
        with self._reading(), self._archive.open(name) as stream:
            return stream.read(size + 1)

    def __contains__(self, name: object) -> bool:
        return name in self.sizes

    def __iter__(self) -> Iterator[str]:
        return iter(self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            OSError,
            OverflowError,
            RuntimeError,
            ValueError,
        ) as error:
            cause = f"the files that it carries cannot be unpacked ({error})"
            raise self._source.damaged(cause) from None


def _fault(sizes: Mapping[str, int]) -> str | None:
    for name in sizes:
        if not _NAME.fullmatch(name):
            return f"{name!r} is not a plain relative name, such as 'labels/en.txt'"
    return f"they exceed {_MOST_BYTES >> 20} MiB" if sum(sizes.values()) > _MOST_BYTES else None
