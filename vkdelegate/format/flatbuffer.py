"""Reads flatbuffer tables from untrusted bytes. Every fault is a `FormatError`.

A field is named by its slot: its position in the schema's table, from 0. A union takes two slots,
its tag and then its table. Scalar types are `struct` codes: "?", "b", "B", "i", "I", "q", "d"...
"""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import Any, TypeVar

from vkdelegate.errors import FormatError

_Member = TypeVar("_Member", bound=IntEnum)

# Offsets may be shared, so a small file can describe a huge tree. Reading stops once it has visited
# this many times the buffer's size.
_MAX_AMPLIFICATION = 64
_SCALARS = {code: struct.Struct("<" + code) for code in "?bBhHiIqQfd"}


def root(data: bytes | memoryview, identifier: bytes, what: str) -> Table:
    """The root table of a buffer with this 4-byte identifier. `what` names it in messages."""
    buffer = _Buffer(memoryview(data), what)
    found = bytes(buffer.slice(4, 4))
    if found != identifier:
        raise buffer.damaged(f"its identifier is {found!r}, not {identifier!r}")
    return Table(buffer, buffer.follow(0))


class Table:
    """One table. An absent vector or string reads as empty, an absent scalar as its default."""

    __slots__ = ("_buffer", "_offsets", "_position")

    def __init__(self, buffer: _Buffer, position: int) -> None:
        vtable = position - buffer.scalar("i", position)
        size = buffer.scalar("H", vtable)
        if size < 4 or size % 2:
            raise buffer.damaged(f"the table at byte {position} has no valid field list")
        self._buffer = buffer
        self._position = position
        self._offsets: tuple[int, ...] = buffer.scalars("H", vtable + 4, size // 2 - 2)

    def damaged(self, cause: str) -> FormatError:
        """The error for contents that are readable but make no sense."""
        return self._buffer.damaged(cause)

    def has(self, slot: int) -> bool:
        return self._field(slot) is not None

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        position = self._field(slot)
        return default if position is None else self._buffer.scalar(code, position)

    def member(self, slot: int, enum: type[_Member]) -> _Member:
        """A field that holds an enum as a ubyte."""
        try:
            return enum(self.scalar(slot, "B"))
        except ValueError as error:
            raise self.damaged(str(error)) from None

    def length(self, slot: int) -> int:
        return self._vector(slot)[1]

    def scalars(self, slot: int, code: str) -> tuple[Any, ...]:
        return self._buffer.scalars(code, *self._vector(slot))

    def structs(self, slot: int, layout: str) -> list[tuple[Any, ...]]:
        """A vector of structs. `layout` is a `struct` format that spells out any padding."""
        start, count = self._vector(slot)
        item = struct.Struct("<" + layout)
        self._buffer.spend(count * item.size)
        return list(item.iter_unpack(self._buffer.slice(start, count * item.size)))

    def blob(self, slot: int) -> memoryview:
        """A vector of bytes, without a copy."""
        return self._buffer.slice(*self._vector(slot))

    def words(self, slot: int) -> bytes:
        """The bytes of a vector of uint."""
        start, count = self._vector(slot)
        return bytes(self._buffer.slice(start, 4 * count))

    def string(self, slot: int) -> str:
        return self._buffer.text(*self._vector(slot))

    def strings(self, slot: int) -> list[str]:
        buffer = self._buffer
        return [buffer.text(*buffer.vector(position)) for position in self._targets(slot)]

    def table(self, slot: int) -> Table | None:
        position = self._field(slot)
        return None if position is None else Table(self._buffer, self._buffer.follow(position))

    def required_table(self, slot: int) -> Table:
        table = self.table(slot)
        if table is None:
            raise self.damaged(f"the table at byte {self._position} lacks its field {slot}")
        return table

    def tables(self, slot: int) -> list[Table]:
        return [Table(self._buffer, position) for position in self._targets(slot)]

    def _field(self, slot: int) -> int | None:
        if slot < len(self._offsets) and self._offsets[slot]:
            return self._position + self._offsets[slot]
        return None

    def _vector(self, slot: int) -> tuple[int, int]:
        position = self._field(slot)
        return (0, 0) if position is None else self._buffer.vector(self._buffer.follow(position))

    def _targets(self, slot: int) -> list[int]:
        start, count = self._vector(slot)
        offsets = self._buffer.scalars("I", start, count)
        return [start + 4 * index + offset for index, offset in enumerate(offsets)]


class _Buffer:
    """The bytes, behind bounds checks and a budget of work."""

    __slots__ = ("_budget", "_data", "_what")

    def __init__(self, data: memoryview, what: str) -> None:
        self._data = data
        self._what = what
        self._budget = _MAX_AMPLIFICATION * len(data)

    def damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self._what} is damaged: {cause}. Copy or export it again.")

    def spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise self.damaged("it describes far more data than it holds")

    def slice(self, start: int, size: int) -> memoryview:
        self._check(start, size)
        return self._data[start : start + size]

    def scalar(self, code: str, position: int) -> Any:
        item = _SCALARS[code]
        self._check(position, item.size)
        return item.unpack_from(self._data, position)[0]

    def scalars(self, code: str, start: int, count: int) -> tuple[Any, ...]:
        size = count * _SCALARS[code].size
        self._check(start, size)
        self.spend(size + 4)
        return struct.unpack_from(f"<{count}{code}", self._data, start)

    def text(self, start: int, size: int) -> str:
        raw = self.slice(start, size)
        self.spend(size + 4)
        try:
            return str(raw, "utf-8")
        except UnicodeDecodeError:
            raise self.damaged(f"the string at byte {start} is not UTF-8") from None

    def follow(self, position: int) -> int:
        offset: int = self.scalar("I", position)
        return position + offset

    def vector(self, position: int) -> tuple[int, int]:
        """The start and the element count of the vector whose length word is at `position`."""
        return position + 4, self.scalar("I", position)

    def _check(self, start: int, size: int) -> None:
        if start < 0 or start + size > len(self._data):
            raise self.damaged(
                f"it refers to bytes {start} to {start + size}, but holds {len(self._data)}"
            )
