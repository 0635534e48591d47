"""Reads a compiled shader: its functions, buffers, specialization and push constants."""

from __future__ import annotations

import struct
from collections import defaultdict
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from vkdelegate.glsl.instructions import Decoration, Op, StorageClass, Words, words_of

PUSH_CONSTANT_BYTES = 128

_ARITHMETIC = range(126, 149)  # OpSNegate to OpDot
_DEBUG_OPS = frozenset({Op.SOURCE, Op.SOURCE_EXTENSION, Op.NAME, Op.MEMBER_NAME})
# No operands look like this: identifiers are smaller, and a function's literals are too.
_BETWEEN_FUNCTIONS = struct.pack("<2I", 1 << 16 | Op.FUNCTION_END, 5 << 16 | Op.FUNCTION)


class Field(NamedTuple):
    """A member of the push-constant block."""

    offset: int
    scalar: str  # float, int or uint
    length: int | None  # None unless it is an array or a vector


class Buffer(NamedTuple):
    name: str
    slot: int
    writable: bool


class Body(NamedTuple):
    words: Words
    parameters: list[tuple[int, int]]  # (pointer type, identifier)
    callees: set[int]
    buffers: set[Buffer]
    decorations: list[int]  # of its values


class Function:
    """Read only when it is needed: a model calls few of a shader's two hundred."""

    def __init__(self, module: Module, code: bytes) -> None:
        self._module, self._code = module, code
        self.returns, self.identifier = struct.unpack_from("<2I", code, 4)

    @cached_property
    def body(self) -> Body:
        buffers, precise = self._module.buffers, self._module.precise
        words = words_of(self._code)
        body, position = Body(words, [], set(), set(), []), 0
        while position < len(words):
            length, op = divmod(words[position], 1 << 16)
            if op == Op.FUNCTION_PARAMETER:
                body.parameters.append((words[position + 1], words[position + 2]))
            elif op == Op.FUNCTION_CALL:
                body.callees.add(words[position + 3])
            elif op == Op.COOPERATIVE_MATRIX_REDUCE:
                body.callees.add(words[position + 5])
            elif op == Op.ACCESS_CHAIN and words[position + 3] in buffers:
                body.buffers.add(buffers[words[position + 3]])
            elif op in _ARITHMETIC and words[position + 2] in precise:
                body.decorations.extend(
                    (3 << 16 | Op.DECORATE, words[position + 2], Decoration.NO_CONTRACTION)
                )
            position += length
        return body


class Module:
    def __init__(self, name: str, binary: bytes) -> None:
        self.name = name
        words = words_of(binary)
        self.header = words[:5]
        self.capabilities: list[int] = []
        self.imports: list[int] = []  # from there to the entry point
        self.entry_point: Words = ()
        self.modes: list[int] = []  # from there to the decorations
        # Types, constants and global variables, and the decorations of each, by identifier.
        self.declarations: dict[int, Words] = {}
        self.annotations: dict[int, list[int]] = defaultdict(list)
        self.built_ins: set[int] = set()
        self.type_names: dict[int, str] = {}
        self.pointees: dict[int, int] = {}
        self.functions: dict[str, Function] = {}
        self.functions_by_id: dict[int, Function] = {}
        self.constants: dict[str, int] = {}  # the specialization id of each
        self.fields: dict[str, Field] = {}
        self.buffers: dict[int, Buffer] = {}  # by the identifier of each of its typed views
        self.precise: set[int] = set()  # the results that must not be contracted

        self._names: dict[int | tuple[int, int], Words] = {}
        self._decorations: dict[int | tuple[int, int], dict[int, int]] = defaultdict(dict)
        self._definitions: dict[int, Words] = {}
        position = 5
        while words[position] & 0xFFFF != Op.FUNCTION:
            end = position + (words[position] >> 16)
            self._read_global(words[position:end])
            position = end
        self.push_constant_bytes = max(
            [offset + 4 * (length or 1) for offset, _, length in self.fields.values()], default=0
        )
        self._find_functions(binary, 4 * position)
        for target, decorations in self._decorations.items():
            if Decoration.SPEC_ID in decorations and target in self._names:
                self.constants[self._name(target)] = decorations[Decoration.SPEC_ID]

    def signature(self, name: str) -> tuple[str, list[str]]:
        """The GLSL types that a function returns and takes."""
        function = self.functions[name]
        taken = [self.type_names[self.pointees[pointer]] for pointer, _ in function.body.parameters]
        return self.type_names[function.returns], taken

    def _read_global(self, instruction: Words) -> None:
        op, operands = instruction[0] & 0xFFFF, instruction[1:]
        if op == Op.ENTRY_POINT:
            self.entry_point = operands
            return
        if op == Op.CAPABILITY:
            self.capabilities += instruction
            return
        if op == Op.NAME:
            self._names[operands[0]] = operands[1:]
        elif op == Op.MEMBER_NAME:
            self._names[operands[0], operands[1]] = operands[2:]
        elif op == Op.DECORATE and operands[1] == Decoration.NO_CONTRACTION:
            self.precise.add(operands[0])
            return  # it goes wherever its function goes
        elif op == Op.DECORATE:
            self._decorations[operands[0]][operands[1]] = operands[-1]
        elif op == Op.MEMBER_DECORATE:
            self._decorations[operands[0], operands[1]][operands[2]] = operands[-1]
        elif op == Op.VARIABLE:
            self._read_variable(self.pointees[operands[0]], operands[1], operands[2])
        elif op == Op.CONSTANT:
            self._definitions[operands[1]] = operands[2:]
        elif Op.TYPE_VOID <= op <= Op.TYPE_POINTER:
            self._read_type(op, operands[0], operands[1:])
        if op not in _DEBUG_OPS:
            self._keep(op, instruction)

    def _keep(self, op: int, instruction: Words) -> None:
        if op in (Op.DECORATE, Op.MEMBER_DECORATE):
            self.annotations[instruction[1]] += instruction
            if op == Op.DECORATE and instruction[2] == Decoration.BUILT_IN:
                self.built_ins.add(instruction[1])
        elif self._definitions:
            is_type = Op.TYPE_VOID <= op <= Op.TYPE_FUNCTION or op == Op.TYPE_COOPERATIVE_MATRIX
            self.declarations[instruction[1 if is_type else 2]] = instruction
        else:
            (self.modes if self.entry_point else self.imports).extend(instruction)

    def _read_type(self, op: int, identifier: int, operands: Words) -> None:
        self._definitions[identifier] = operands
        if op == Op.TYPE_POINTER:
            self.pointees[identifier] = operands[1]
        elif op == Op.TYPE_VOID:
            self.type_names[identifier] = "void"
        elif op == Op.TYPE_FLOAT and operands[0] == 32:
            self.type_names[identifier] = "float"
        elif op == Op.TYPE_INT and operands[0] == 32:
            self.type_names[identifier] = "int" if operands[1] else "uint"
        elif op == Op.TYPE_VECTOR and operands[0] in self.type_names:
            prefix = {"float": "", "int": "i", "uint": "u"}[self.type_names[operands[0]]]
            self.type_names[identifier] = f"{prefix}vec{operands[1]}"

    def _read_variable(self, block: int, identifier: int, storage_class: int) -> None:
        if storage_class == StorageClass.PUSH_CONSTANT:
            for index, member in enumerate(self._definitions[block]):
                length = None
                if member not in self.type_names:
                    member, length_constant = self._definitions[member]
                    length = self._definitions[length_constant][0]
                elif "vec" in self.type_names[member]:
                    member, length = self._definitions[member]
                offset = self._decorations[block, index][Decoration.OFFSET]
                self.fields[self._name((block, index))] = Field(
                    offset, self.type_names[member], length
                )
        elif Decoration.BINDING in self._decorations.get(identifier, ()):
            # The typed views of one buffer are called NAME_words, NAME_pairs and NAME_quads.
            name = self._name((block, 0)).rsplit("_", 1)[0]
            writable = Decoration.NON_WRITABLE not in self._decorations[block, 0]
            self.buffers[identifier] = Buffer(
                name, self._decorations[identifier][Decoration.BINDING], writable
            )

    def _find_functions(self, binary: bytes, start: int) -> None:
        while start < len(binary):
            found = binary.find(_BETWEEN_FUNCTIONS, start)
            end = len(binary) if found < 0 else found + 4
            function = Function(self, binary[start:end])
            self.functions[self._name(function.identifier)] = function
            self.functions_by_id[function.identifier] = function
            start = end

    def _name(self, target: int | tuple[int, int]) -> str:
        words = self._names[target]
        text = struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()
        return text.partition("(")[0]  # a function's goes on with its parameters' types


@cache
def load_module(name: str) -> Module:
    return Module(name, (Path(__file__).parent / "spirv" / f"{name}.spv").read_bytes())
