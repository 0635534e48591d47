"""SPIR-V instructions, as tuples of words. The first word holds the length and the opcode."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import chain

Words = tuple[int, ...]


class Op(IntEnum):
    """The opcodes that reading, linking, baking, folding and guarding involve."""

    SOURCE = 3
    SOURCE_EXTENSION = 4
    NAME = 5
    MEMBER_NAME = 6
    EXTENSION = 10
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_VOID = 19
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_ARRAY = 28
    TYPE_RUNTIME_ARRAY = 29
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    TYPE_FUNCTION = 33
    CONSTANT_TRUE = 41
    CONSTANT_FALSE = 42
    CONSTANT = 43
    CONSTANT_COMPOSITE = 44
    SPEC_CONSTANT_TRUE = 48
    SPEC_CONSTANT_FALSE = 49
    SPEC_CONSTANT = 50
    SPEC_CONSTANT_COMPOSITE = 51
    SPEC_CONSTANT_OP = 52
    FUNCTION = 54
    FUNCTION_PARAMETER = 55
    FUNCTION_END = 56
    FUNCTION_CALL = 57
    VARIABLE = 59
    LOAD = 61
    STORE = 62
    ACCESS_CHAIN = 65
    DECORATE = 71
    MEMBER_DECORATE = 72
    COMPOSITE_CONSTRUCT = 80
    BITCAST = 124
    LOGICAL_OR = 166
    LOGICAL_AND = 167
    LOGICAL_NOT = 168
    INTEGER_NOT_EQUAL = 171
    PHI = 245
    LOOP_MERGE = 246
    SELECTION_MERGE = 247
    LABEL = 248
    BRANCH = 249
    BRANCH_CONDITIONAL = 250
    SWITCH = 251
    RETURN = 253
    RETURN_VALUE = 254
    UNREACHABLE = 255
    TYPE_COOPERATIVE_MATRIX = 4456
    COOPERATIVE_MATRIX_REDUCE = 5366


class Decoration(IntEnum):
    SPEC_ID = 1
    BLOCK = 2
    ARRAY_STRIDE = 6
    BUILT_IN = 11
    NON_WRITABLE = 24
    BINDING = 33
    SET = 34
    OFFSET = 35
    NO_CONTRACTION = 42


class StorageClass(IntEnum):
    PRIVATE = 6
    FUNCTION = 7
    PUSH_CONSTANT = 9
    STORAGE_BUFFER = 12


LISTS_VARIABLES = 0x10400  # the first version of SPIR-V whose entry points list all global ones


def instruction(op: Op, *operands: int) -> Words:
    return (len(operands) + 1 << 16 | op, *operands)


def words_of(code: bytes) -> Words:
    return struct.unpack(f"<{len(code) // 4}I", code)


def instructions(words: Words) -> Iterator[Words]:
    start = 0
    while start < len(words):
        end = start + (words[start] >> 16)
        yield words[start:end]
        start = end


def assembled(original: Words, next_id: int, code: Iterable[Iterable[int]]) -> bytes:
    """A module with the header of `original`, and with identifiers below `next_id`."""
    words = [*original[:3], next_id, 0, *chain.from_iterable(code)]
    return struct.pack(f"={len(words)}I", *words)
