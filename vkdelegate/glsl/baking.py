"""Bakes specialization constants into a linked shader, for drivers that mishandle them.

MoltenVK before 1.3.0 gives an array the size that its constants have by default. SwiftShader does
not work out expressions of constants, so it compiles the code that they switch off.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from ctypes import c_int32

from vkdelegate.glsl.instructions import (
    Decoration,
    Op,
    Words,
    assembled,
    instruction,
    instructions,
    words_of,
)
from vkdelegate.glsl.pruning import pruned

_WORD = 0xFFFFFFFF
_SHUFFLE, _EXTRACT = 79, 81


def _signed(function: Callable[[int, int], int]) -> Callable[[int, int], int]:
    return lambda a, b: function(c_int32(a).value, c_int32(b).value)


# By opcode. What is undefined, such as a quotient by zero, is in code that is switched off.
_OPERATIONS: dict[int, Callable[..., int]] = {
    126: operator.neg,
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: lambda a, b: b and a // b,
    135: _signed(lambda a, b: b and int(a / b)),
    137: lambda a, b: b and a % b,
    139: _signed(lambda a, b: b and a % b),
    164: operator.eq,
    165: operator.ne,
    166: operator.or_,
    167: operator.and_,
    168: operator.not_,
    169: lambda condition, a, b: a if condition else b,
    170: operator.eq,
    171: operator.ne,
    172: operator.gt,
    173: _signed(operator.gt),
    174: operator.ge,
    175: _signed(operator.ge),
    176: operator.lt,
    177: _signed(operator.lt),
    178: operator.le,
    179: _signed(operator.le),
    194: lambda a, b: a >> b % 32,
    195: _signed(lambda a, b: a >> b % 32),
    196: lambda a, b: a << b % 32,
    197: operator.or_,
    198: operator.xor,
    199: operator.and_,
    200: operator.invert,
}


def bake(spirv: bytes, constants: Mapping[int, int]) -> bytes:
    """The shader with these values, by specialization id, less the code that they rule out."""
    words = words_of(spirv)
    baker = _Baker(constants, words[3])
    baked = [new for old in instructions(words[5:]) for new in baker.rewrite(old)]
    return assembled(words, baker.next_id, pruned(baked))


class _Baker:
    def __init__(self, constants: Mapping[int, int], next_id: int) -> None:
        self.next_id = next_id
        self._constants = constants
        self._given: dict[int, int] = {}  # by the constant's identifier
        self._values: dict[int, Words] = {}  # the components of each scalar and vector
        self._components: dict[int, int] = {}  # the scalar type of each vector type
        self._bool = 0

    def rewrite(self, words: Words) -> Iterator[Words]:
        op, operands = words[0] & 0xFFFF, words[1:]
        if op == Op.DECORATE and operands[1] == Decoration.SPEC_ID:
            if operands[2] in self._constants:
                self._given[operands[0]] = self._constants[operands[2]]
        elif op in (Op.SPEC_CONSTANT_TRUE, Op.SPEC_CONSTANT_FALSE, Op.SPEC_CONSTANT):
            kind, identifier, *default = operands
            value = default[0] if default else op == Op.SPEC_CONSTANT_TRUE
            yield self._scalar(kind, identifier, self._given.get(identifier, value))
        elif op == Op.SPEC_CONSTANT_OP:
            kind, identifier, operation = operands[:3]
            yield from self._define(kind, identifier, self._evaluate(operation, operands[3:]))
        elif op in (Op.SPEC_CONSTANT_COMPOSITE, Op.CONSTANT_COMPOSITE):
            self._values[operands[1]] = tuple(self._values[part][0] for part in operands[2:])
            yield instruction(Op.CONSTANT_COMPOSITE, *operands)
        else:
            self._note(op, operands)
            yield words

    def _note(self, op: int, operands: Words) -> None:
        if op == Op.TYPE_BOOL:
            self._bool = operands[0]
        elif op == Op.TYPE_VECTOR:
            self._components[operands[0]] = operands[1]
        elif op in (Op.CONSTANT_TRUE, Op.CONSTANT_FALSE, Op.CONSTANT):
            self._values[operands[1]] = operands[2:] or (op == Op.CONSTANT_TRUE,)

    def _evaluate(self, opcode: int, operands: Words) -> Words:
        if opcode == _EXTRACT:
            return (self._values[operands[0]][operands[1]],)
        if opcode == _SHUFFLE:
            both = self._values[operands[0]] + self._values[operands[1]]
            return tuple(both[at] for at in operands[2:])
        values = [self._values[operand] for operand in operands]
        width = max(map(len, values))  # a lone condition may choose between vectors
        spread = [value * (width // len(value)) for value in values]
        return tuple(result & _WORD for result in map(_OPERATIONS[opcode], *spread))

    def _define(self, kind: int, identifier: int, values: Words) -> Iterator[Words]:
        if kind not in self._components:
            yield self._scalar(kind, identifier, values[0])
            return
        parts = range(self.next_id, self.next_id + len(values))
        self.next_id = parts.stop
        for part, value in zip(parts, values, strict=True):
            yield self._scalar(self._components[kind], part, value)
        self._values[identifier] = values
        yield instruction(Op.CONSTANT_COMPOSITE, kind, identifier, *parts)

    def _scalar(self, kind: int, identifier: int, value: int) -> Words:
        if kind != self._bool:
            self._values[identifier] = (value,)
            return instruction(Op.CONSTANT, kind, identifier, value)
        self._values[identifier] = (bool(value),)
        return instruction(Op.CONSTANT_TRUE if value else Op.CONSTANT_FALSE, kind, identifier)
