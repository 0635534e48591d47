"""Writes flatbuffer tables. Fields go by slot, and scalar types by `struct` code, as in reading."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flatbuffers

_PREPEND = {
    "?": "PrependBoolSlot",
    "B": "PrependUint8Slot",
    "i": "PrependInt32Slot",
    "I": "PrependUint32Slot",
    "q": "PrependInt64Slot",
    "Q": "PrependUint64Slot",
}


class Scalar(NamedTuple):
    code: str
    value: int | None
    default: int | None = 0  # a value that equals it is left out


class Struct(NamedTuple):
    """One that lies in its table, and whose members are all uint."""

    members: Sequence[int]


class FlatbufferWriter:
    """Each method returns the offset of what it wrote, which is 0 for an empty vector."""

    def __init__(self) -> None:
        self._builder = flatbuffers.Builder(1024)

    def finish(self, root: int, identifier: bytes) -> bytes:
        self._builder.Finish(root, identifier)
        return bytes(self._builder.Output())

    def table(self, fields: Mapping[Any, int | Scalar | Struct]) -> int:
        """A field that is a plain int is the offset of something written before."""
        self._builder.StartObject(max(fields) + 1)
        for slot, field in fields.items():
            if isinstance(field, Struct):
                for member in reversed(field.members):
                    self._builder.PrependUint32(member)
                self._builder.PrependStructSlot(slot, self._builder.Offset(), 0)
            elif not isinstance(field, Scalar):
                self._builder.PrependUOffsetTRelativeSlot(slot, field, 0)
            elif field.value is not None:
                getattr(self._builder, _PREPEND[field.code])(slot, field.value, field.default)
        return int(self._builder.EndObject())

    def string(self, text: str) -> int:
        return int(self._builder.CreateSharedString(text))

    def scalars(self, code: str, items: Sequence[int]) -> int:
        return self._vector(struct.pack(f"<{len(items)}{code}", *items), len(items), code)

    def words(self, data: bytes) -> int:
        """Bytes as a vector of uint, which is aligned as Vulkan wants code and push constants."""
        return self._vector(data, len(data) // 4, "I")

    def structs(self, layout: str, items: Sequence[Sequence[Any]]) -> int:
        """`layout` starts with its widest member, and spells out any padding."""
        item = struct.Struct("<" + layout)
        return self._vector(b"".join(item.pack(*each) for each in items), len(items), layout[0])

    def offsets(self, offsets: Sequence[int]) -> int:
        """A vector of tables or of strings."""
        if not offsets:
            return 0
        self._builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())

    def _vector(self, data: bytes, count: int, widest: str) -> int:
        if not count:
            return 0
        self._builder.StartVector(len(data) // count, count, struct.calcsize("<" + widest))
        # StartVector has made the room. Filling it at once is much faster than field by field.
        end = self._builder.head
        self._builder.head = end - len(data)
        self._builder.Bytes[self._builder.head : end] = data
        return int(self._builder.EndVector())
