"""Fuses element-wise work into a compiled shader, without a shader compiler.

A kernel calls stubs such as `emit_vector`. Linking replaces a stub's body with straight-line calls
of the shader's other GLSL functions, and drops every function and declaration that is then unused.
"""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import NamedTuple

from vkdelegate.glsl.instructions import Op, StorageClass, Words, assembled, instruction, words_of
from vkdelegate.glsl.module import Buffer, Function, Module, load_module

LITERAL = "literal"
_PRESERVING_CAPABILITY, _PRESERVING_MODE = 4466, 4461  # SignedZeroInfNanPreserve
_FLOAT_CONTROLS = words_of(b"SPV_KHR_float_controls\0\0")

Statement = tuple[str, tuple[int, ...]]
"""A function and its arguments, or `LITERAL` and one uint.

Arguments count through the stub's parameters, then through the statements' results.
"""


class StubBody(NamedTuple):
    """The body of a stub. A stub that returns something returns its last result."""

    stub: str
    statements: tuple[Statement, ...]


class LinkedShader:
    """A shader with its stubs filled in. Get one from `link`."""

    def __init__(self, module: Module, stub_bodies: tuple[StubBody, ...]) -> None:
        self.module = module
        self._stub_bodies = {
            module.functions[stub_body.stub].identifier: stub_body for stub_body in stub_bodies
        }
        self._reachable = self._find_reachable()
        used = {buffer for function in self._reachable for buffer in function.body.buffers}
        self.buffers: list[Buffer] = sorted(used, key=lambda buffer: buffer.slot)
        self.slots = tuple(buffer.slot for buffer in self.buffers)
        self._identity = (module.name, stub_bodies)
        self._hash = hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LinkedShader) and self._identity == other._identity

    def _find_reachable(self) -> list[Function]:
        functions, by_id = self.module.functions, self.module.functions_by_id
        seen, waiting = set(), [functions["main"].identifier]
        while waiting:
            identifier = waiting.pop()
            if identifier in seen:
                continue
            seen.add(identifier)
            if stub_body := self._stub_bodies.get(identifier):
                names = {name for name, _ in stub_body.statements} - {LITERAL}
                waiting += [functions[name].identifier for name in names]
            else:
                waiting += by_id[identifier].body.callees
        return [function for function in by_id.values() if function.identifier in seen]

    @cached_property
    def spirv(self) -> bytes:
        return self._assemble((), ())

    @cached_property
    def preserving_spirv(self) -> bytes:
        """The same, but the driver may not ignore float32's infinities, NaN or sign of zero."""
        main = self.module.functions["main"].identifier
        capability = instruction(Op.CAPABILITY, _PRESERVING_CAPABILITY)
        extension = instruction(Op.EXTENSION, *_FLOAT_CONTROLS)
        mode = instruction(Op.EXECUTION_MODE, main, _PRESERVING_MODE, 32)
        return self._assemble(capability + extension, mode)

    def _assemble(self, requirements: Words, modes: Words) -> bytes:
        module, writer = self.module, _Writer(self.module)
        decorations: list[int] = []
        bodies: list[int] = []
        for function in self._reachable:
            stub_body = self._stub_bodies.get(function.identifier)
            bodies += writer.fill(function, stub_body) if stub_body else function.body.words
            decorations += function.body.decorations
        entry_point = self._entry_point()
        declared = self._declarations({*bodies, *entry_point, *module.modes})
        sections = [
            module.capabilities,
            requirements,
            module.imports,
            entry_point,
            modes,
            module.modes,
            *[module.annotations.get(identifier, ()) for identifier in declared],
            decorations,
            *[module.declarations[identifier] for identifier in declared],
            writer.constants,
            bodies,
        ]
        return assembled(module.header, writer.next_id, sections)

    def _declarations(self, words: set[int]) -> list[int]:
        """Those that code with these words may need. A literal that looks like an identifier only
        keeps one too many."""
        module, found = self.module, []
        words |= module.built_ins
        for identifier, declaration in reversed(module.declarations.items()):
            # Guards and literals are made of these two types.
            if identifier in words or declaration[0] & 0xFFFF in (Op.TYPE_BOOL, Op.TYPE_INT):
                words.update(declaration)
                found.append(identifier)
        return found[::-1]

    def _entry_point(self) -> tuple[int, ...]:
        """Newer SPIR-V lists buffers there, and the pipeline's layout has only those in use."""
        head, listed = self.module.entry_point[:4], self.module.entry_point[4:]  # up to "main"
        unused = {at for at, buffer in self.module.buffers.items() if buffer not in self.buffers}
        return instruction(Op.ENTRY_POINT, *head, *[at for at in listed if at not in unused])


@lru_cache(maxsize=1024)
def link(shader: str, stub_bodies: tuple[StubBody, ...]) -> LinkedShader:
    return LinkedShader(load_module(shader), stub_bodies)


class _Writer:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._uint = next(key for key, name in module.type_names.items() if name == "uint")
        self.next_id = module.header[3]
        self.constants: list[int] = []

    def _new_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def fill(self, stub: Function, stub_body: StubBody) -> list[int]:
        module = self._module
        variables: list[int] = []
        code: list[int] = []
        values: list[tuple[int, int]] = []  # (type, identifier)
        for pointer, parameter in stub.body.parameters:
            values.append((module.pointees[pointer], self._new_id()))
            code += instruction(Op.LOAD, *values[-1], parameter)
        for name, arguments in stub_body.statements:
            if name == LITERAL:
                values.append((self._uint, self._new_id()))
                self.constants += instruction(Op.CONSTANT, *values[-1], *arguments)
                continue
            callee, passed = module.functions[name], []
            # GLSL passes every argument through a variable of its own.
            for (pointer, _), argument in zip(callee.body.parameters, arguments, strict=True):
                kind, value = values[argument]
                if kind != module.pointees[pointer]:
                    raise TypeError(
                        f"{name} was given a {module.type_names[kind]}: {module.signature(name)}"
                    )
                passed.append(self._new_id())
                variables += instruction(Op.VARIABLE, pointer, passed[-1], StorageClass.FUNCTION)
                code += instruction(Op.STORE, passed[-1], value)
            values.append((callee.returns, self._new_id()))
            code += instruction(Op.FUNCTION_CALL, *values[-1], callee.identifier, *passed)
        if module.type_names[stub.returns] == "void":
            code += instruction(Op.RETURN)
        else:
            code += instruction(Op.RETURN_VALUE, values[-1][1])
        head = stub.body.words[: 5 + 3 * len(stub.body.parameters)]
        label, end = instruction(Op.LABEL, self._new_id()), instruction(Op.FUNCTION_END)
        return [*head, *label, *variables, *code, *end]
