"""Makes a linked shader do nothing unless a word in one of its bindings is set."""

from __future__ import annotations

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


@lru_cache(maxsize=256)
def with_guard(spirv: bytes, slot: int, word: int) -> bytes:
    """A new `main` reads the word, and then calls the old one."""
    words = words_of(spirv)
    code, ids = list(instructions(words[5:])), count(words[3])

    def first(op: Op, *operands: int) -> int:
        matching = (at for at, each in enumerate(code) if each[0] & 0xFFFF == op)
        return next((at for at in matching if code[at][2:][: len(operands)] == operands), 0)

    uint, entry = code[first(Op.TYPE_INT, 32, 0)][1], first(Op.ENTRY_POINT)
    main, old_main = code[entry][2], next(ids)
    start = first(Op.FUNCTION, main)
    head, void = code[start], code[start][1]
    code[start] = (*head[:2], old_main, *head[3:])

    array, block, block_pointer, word_pointer, buffer, zero, index = (next(ids) for _ in range(7))
    decorations = [
        instruction(Op.DECORATE, array, Decoration.ARRAY_STRIDE, 4),
        instruction(Op.DECORATE, block, Decoration.BLOCK),
        instruction(Op.MEMBER_DECORATE, block, 0, Decoration.NON_WRITABLE),
        instruction(Op.MEMBER_DECORATE, block, 0, Decoration.OFFSET, 0),
        instruction(Op.DECORATE, buffer, Decoration.SET, 0),
        instruction(Op.DECORATE, buffer, Decoration.BINDING, slot),
    ]
    declarations: list[Words] = [
        instruction(Op.TYPE_RUNTIME_ARRAY, array, uint),
        instruction(Op.TYPE_STRUCT, block, array),
        instruction(Op.TYPE_POINTER, block_pointer, StorageClass.STORAGE_BUFFER, block),
        instruction(Op.TYPE_POINTER, word_pointer, StorageClass.STORAGE_BUFFER, uint),
        instruction(Op.VARIABLE, block_pointer, buffer, StorageClass.STORAGE_BUFFER),
        instruction(Op.CONSTANT, uint, zero, 0),
        instruction(Op.CONSTANT, uint, index, word),
    ]
    boolean = code[first(Op.TYPE_BOOL)][1]  # every shader has constants of that type
    address, value, is_set, then, end = (next(ids) for _ in range(5))
    code += [
        head,
        instruction(Op.LABEL, next(ids)),
        instruction(Op.ACCESS_CHAIN, word_pointer, address, buffer, zero, index),
        instruction(Op.LOAD, uint, value, address),
        instruction(Op.INTEGER_NOT_EQUAL, boolean, is_set, value, zero),
        instruction(Op.SELECTION_MERGE, end, 0),
        instruction(Op.BRANCH_CONDITIONAL, is_set, then, end),
        instruction(Op.LABEL, then),
        instruction(Op.FUNCTION_CALL, void, next(ids), old_main),
        instruction(Op.BRANCH, end),
        instruction(Op.LABEL, end),
        instruction(Op.RETURN),
        instruction(Op.FUNCTION_END),
    ]
    if words[1] >= LISTS_VARIABLES:
        code[entry] = instruction(Op.ENTRY_POINT, *code[entry][1:], buffer)
    for op, added in (Op.FUNCTION, declarations), (Op.DECORATE, decorations):
        code[first(op) : first(op)] = added
    return assembled(words, next(ids), code)
