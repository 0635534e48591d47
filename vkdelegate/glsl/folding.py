"""Turns some of a linked shader's push constants into specialization constants.

Its block becomes a private variable, which `main` first fills from those and from a new block.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import count

from vkdelegate.glsl.instructions import (
    LISTS_VARIABLES,
    Decoration,
    Op,
    StorageClass,
    Words,
    assembled,
    instruction,
    instructions,
    words_of,
)
from vkdelegate.glsl.module import PUSH_CONSTANT_BYTES

FIRST_ID = 200  # the specialization id of the block's first word


@lru_cache(maxsize=256)
def with_folded(spirv: bytes, folded: frozenset[int]) -> bytes:
    """`folded` counts in words."""
    words = words_of(spirv)
    code = list(instructions(words[5:]))

    def positions(op: Op) -> Iterator[int]:
        return (at for at, each in enumerate(code) if each[0] & 0xFFFF == op)

    pointers = [
        at for at in positions(Op.TYPE_POINTER) if code[at][2] == StorageClass.PUSH_CONSTANT
    ]
    for at in pointers:
        code[at] = (*code[at][:2], StorageClass.PRIVATE, code[at][3])
    old = next(
        (at for at in positions(Op.VARIABLE) if code[at][3] == StorageClass.PUSH_CONSTANT), None
    )
    if old is None:
        return spirv
    code[old] = (*code[old][:3], StorageClass.PRIVATE)

    entry, start = next(positions(Op.ENTRY_POINT)), next(positions(Op.FUNCTION))
    filler = _Filler(code[:start], words[3], folded)
    filler.fill(*code[old][1:3])
    first = 2 + next(at for at in positions(Op.FUNCTION) if code[at][2] == code[entry][2])
    while code[first][0] & 0xFFFF == Op.VARIABLE:
        first += 1
    code[first:first], code[start:start] = filler.code, filler.declarations
    if words[1] >= LISTS_VARIABLES:
        code[entry] = instruction(Op.ENTRY_POINT, *code[entry][1:], filler.pushed)
    decorations = next(positions(Op.DECORATE))
    code[decorations:decorations] = filler.decorations
    # A private variable's type must have no layout.
    kept = (each for each in code if not (_is_decoration(each) and each[1] in filler.types))
    return assembled(words, next(filler.ids), kept)


def _is_decoration(each: Words) -> bool:
    return each[0] & 0xFFFF in (Op.DECORATE, Op.MEMBER_DECORATE)


class _Filler:
    def __init__(self, header: list[Words], next_id: int, folded: frozenset[int]) -> None:
        self.ids, self._folded = count(next_id), folded
        self.types: set[int] = set()  # of the block and its parts
        self.declarations: list[Words] = []
        self.code: list[Words] = []
        self._defined: dict[int, Words] = {}
        self._offsets: dict[tuple[int, int], int] = {}
        for each in header:
            op = each[0] & 0xFFFF
            if Op.TYPE_INT <= op <= Op.TYPE_POINTER or op == Op.CONSTANT:
                self._defined[each[2 if op == Op.CONSTANT else 1]] = each
            if op == Op.TYPE_INT and each[2:] == (32, 0):
                self._uint = each[1]
            if op == Op.MEMBER_DECORATE and each[3] == Decoration.OFFSET:
                self._offsets[each[1], each[2]] = each[4]

        array = self._declare(Op.TYPE_ARRAY, self._uint, self._number(PUSH_CONSTANT_BYTES // 4))
        block = self._declare(Op.TYPE_STRUCT, array)
        self._word_pointer = self._declare(Op.TYPE_POINTER, StorageClass.PUSH_CONSTANT, self._uint)
        pointer = self._declare(Op.TYPE_POINTER, StorageClass.PUSH_CONSTANT, block)
        self.pushed = self._add(self.declarations, Op.VARIABLE, pointer, StorageClass.PUSH_CONSTANT)
        self.decorations = [
            instruction(Op.DECORATE, array, Decoration.ARRAY_STRIDE, 4),
            instruction(Op.DECORATE, block, Decoration.BLOCK),
            instruction(Op.MEMBER_DECORATE, block, 0, Decoration.OFFSET, 0),
        ]

    def fill(self, pointer: int, variable: int) -> None:
        value = self._value(self._defined[pointer][3], 0)
        self.code.append(instruction(Op.STORE, variable, value))

    def _value(self, kind: int, word: int) -> int:
        """What starts at this word. Arrays and vectors hold scalars."""
        head, _, *operands = self._defined[kind]
        if (op := head & 0xFFFF) in (Op.TYPE_INT, Op.TYPE_FLOAT):
            bits = self._word(word)
            return bits if kind == self._uint else self._add(self.code, Op.BITCAST, kind, bits)
        if op == Op.TYPE_STRUCT:
            parts = [(each, self._offsets[kind, at] // 4) for at, each in enumerate(operands)]
        else:
            length = operands[1] if op == Op.TYPE_VECTOR else self._defined[operands[1]][3]
            parts = [(operands[0], word + at) for at in range(length)]
        self.types.add(kind)
        values = [self._value(*part) for part in parts]
        return self._add(self.code, Op.COMPOSITE_CONSTRUCT, kind, *values)

    def _word(self, word: int) -> int:
        if word in self._folded:
            constant = self._add(self.declarations, Op.SPEC_CONSTANT, self._uint, 0)
            self.decorations.append(
                instruction(Op.DECORATE, constant, Decoration.SPEC_ID, FIRST_ID + word)
            )
            return constant
        place = self.pushed, self._number(0), self._number(word)
        address = self._add(self.code, Op.ACCESS_CHAIN, self._word_pointer, *place)
        return self._add(self.code, Op.LOAD, self._uint, address)

    def _number(self, value: int) -> int:
        return self._add(self.declarations, Op.CONSTANT, self._uint, value)

    def _declare(self, op: Op, *operands: int) -> int:
        self.declarations.append(instruction(op, result := next(self.ids), *operands))
        return result

    def _add(self, section: list[Words], op: Op, kind: int, *operands: int) -> int:
        section.append(instruction(op, kind, result := next(self.ids), *operands))
        return result
