"""What the blob's writer and reader share: the header, and the slots of `schema.fbs`."""

from __future__ import annotations

import struct
from enum import IntEnum

MAGIC = b"VKDB"
VERSION = 1
IDENTIFIER = b"VKDG"
HEADER = struct.Struct("<4sIII")  # magic, version, the flatbuffer's size and its CRC-32

SIZE_LAYOUT = "qqq"
ARGUMENT_LAYOUT = "qB7x"
UPDATE_LAYOUT = "II"
NO_SYMBOL = -1

Kind = IntEnum("Kind", "NONE BOOL INT FLOAT TEXT DTYPE REF LIST", start=0)
SymbolField = IntEnum("SymbolField", "NAME LOWER UPPER", start=0)
ValueField = IntEnum("ValueField", "NAME DTYPE SHAPE ROLE DATA_KEY STORED", start=0)
NodeField = IntEnum("NodeField", "OP ARGS TEXTS OUTPUTS LAYER SOURCE HALF FAST", start=0)
GraphField = IntEnum("GraphField", "VALUES NODES INPUTS OUTPUTS UPDATES SYMBOLS", start=0)


def float_to_bits(number: float) -> int:
    return int(struct.unpack("<q", struct.pack("<d", number))[0])


def bits_to_float(bits: int) -> float:
    return float(struct.unpack("<d", struct.pack("<q", bits))[0])
