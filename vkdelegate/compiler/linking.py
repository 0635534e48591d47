"""Turns a step's chains into the bodies of its shader's stubs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Features
from vkdelegate.glsl.link import LITERAL, LinkedShader, Statement, StubBody, link
from vkdelegate.glsl.module import load_module
from vkdelegate.ir.chain_code import (
    GATE,
    GIVEN,
    LOAD,
    NUMBER,
    POSITION,
    SAME,
    STORE,
    ChainCode,
    Instruction,
    View,
    memoized,
)
from vkdelegate.ir.step import Step, operand_key
from vkdelegate.ir.tensor import Storage, window_of

_WORD, _MAGNITUDE = 0xFFFFFFFF, 0x7FFFFFFF
_ROUNDING = range(0x46800000, 0x4C000000)  # the bits of the floats from 2^14 to 2^25
_ROW, _COLUMN, _GIVEN = range(3)  # a stub's parameters

# For stubs that a kernel mentions, but that its specialization constants switch off.
_IDLE: dict[str, tuple[Statement, ...]] = {
    "fetch_vector": ((LITERAL, (0,)), ("from_bits", (2,)), ("join_vector", (3, 3, 3, 3))),
    "fetch_long": ((LITERAL, (0,)), ("from_words", (2, 2))),
    "emit_vector": (),
    "emit_long": (),
}

# All that a stub's body depends on of a storage: which it is, its type, and whether it binds whole.
_Operand = tuple[int, DType, bool]
_Outline = tuple[ChainCode, tuple[_Operand, ...]]


class LinkedChains(NamedTuple):
    """A step's shader with its chains, and the bindings and push constants that they refer to."""

    linked: LinkedShader
    windows: dict[str, tuple[Storage, int, int]]  # the bytes that each binding covers
    words: Sequence[int]
    float_words: Collection[int]  # those of the whole block that hold floats


def link_chains(step: Step, features: Features) -> LinkedChains:
    source, sink = step.source, step.sink
    first = source.storages if source else ()
    storages = first + (sink.storages if sink else ())
    limit = features.max_binding_bytes
    operands = tuple([(storages.index(s), s.dtype, s.byte_size <= limit) for s in storages])
    linker = _link(
        step.shader,
        source and (source.code, operands[: len(first)]),
        sink and (sink.code, operands[len(first) :]),
        step.narrows(sink),
    )
    windows = {
        name: (storages[at], start, end) for name, (at, start, end) in linker.windows.items()
    }
    return LinkedChains(linker.linked, windows, linker.words, linker.float_words)


class _Linker:
    """Sizes, strides and scalars take the `room` words that the shader's block leaves for them. Any
    beyond that become literals, which costs a pipeline for each value but sets no limit."""

    def __init__(
        self, shader: str, source: _Outline | None, sink: _Outline | None, narrows: bool
    ) -> None:
        module = load_module(shader)
        self.room = module.fields["chain"].length or 0 if "chain" in module.fields else 0
        self.words: list[int] = []
        self.first_word = module.fields["chain"].offset // 4 if self.room else 0
        self.float_words = {
            offset // 4 + at
            for offset, scalar, length in module.fields.values()
            for at in range((length or 1) * (scalar == "float"))
        }
        self.windows: dict[str, tuple[int, int, int]] = {}  # an operand's identity, and its bytes
        self._names: dict[Hashable, str] = {}
        for code, operands in filter(None, (source, sink)):
            for view in code.loads:
                self._cover(self.name(view, operands[view.slot]), code, view, operands[view.slot])
        if sink:
            code, operands = sink
            self._cover("result", code, code.target, operands[code.target.slot])

        bodies = _IDLE | {"finish": (("report_overflow", ()),) if narrows else ()}
        if source:
            is_float = source[0].instructions[-1].is_float
            writer = _Writer(self, source, is_float, 2)
            bodies["fetch_vector" if is_float else "fetch_long"] = writer.write()
        if sink:
            is_float = all(each.is_float for each in sink[0].instructions if each.function == GIVEN)
            writer = _Writer(self, sink, is_float, 3)
            bodies["emit_vector" if is_float else "emit_long"] = writer.write()
            if "touch_sink" in module.functions:
                bodies["touch_sink"] = writer.touch()
        stub_bodies = [
            StubBody(stub, body) for stub, body in bodies.items() if stub in module.functions
        ]
        self.linked = link(shader, tuple(stub_bodies))
        self.words += [0] * (self.room - len(self.words))

    def name(self, view: View, operand: _Operand) -> str:
        """A load's binding."""
        identity, _, binds_whole = operand
        key = operand_key(identity, view, binds_whole)
        return self._names.setdefault(key, f"operand{len(self._names)}")

    def _cover(self, name: str, code: ChainCode, view: View, operand: _Operand) -> None:
        identity, dtype, _ = operand
        start, end = window_of(dtype, view.offset, view.last(code.shape))
        _, known_start, known_end = self.windows.get(name, (0, start, end))
        self.windows[name] = identity, min(start, known_start), max(end, known_end)


_link = memoized(_Linker)


class _Writer:
    """Writes one stub's body. Values are numbered as in `link`; most come once a component."""

    def __init__(
        self, linker: _Linker, outline: _Outline, is_vector: bool, parameters: int
    ) -> None:
        code, self._operands = outline
        self._linker, self._code = linker, code
        self._width = code.width if is_vector and not code.is_gated else 1
        self._is_vector, self._part = is_vector, 0
        self._pushed: dict[Hashable, int] = {}  # the place of each among the linker's words
        self._start(parameters)

    def _start(self, parameters: int) -> None:
        code, self._parameters = self._code, parameters
        self._numbers: dict[Statement, int] = {}
        column = self._call("index_across", _COLUMN, self._literal(4)) if code.is_gated else _COLUMN
        self._indices = self._split(_ROW, range(code.row_rank))
        self._indices += self._split(column, range(code.row_rank, len(code.shape) - code.is_gated))

    def write(self) -> tuple[Statement, ...]:
        instructions = self._code.instructions
        if self._code.is_gated:
            self._run_parts()
            return tuple(self._numbers)
        values = self._run(instructions)
        if instructions[-1].function == STORE:
            return tuple(self._numbers)
        result = (
            ("join_vector", (*values[-1] * 4,)[:4])
            if self._is_vector
            else ("same_long", (values[-1][0],))
        )
        return (*self._numbers, result)

    def touch(self) -> tuple[Statement, ...]:
        """A second body for a sink. See glsl/chain/touch.glsl."""
        self._start(2)
        self._indices += [self._literal(0)] * self._code.is_gated
        total = self._call("from_bits", self._literal(0))
        for each in self._code.instructions:
            if each.function == LOAD and each.view and each.is_float and not each.arguments:
                value = self._call(f"{self._binding(each, each.view)}_load", self._address(each))
                total = self._call("float_add", total, value)
        return (*self._numbers, ("float_add", (total, total)))

    def _run_parts(self) -> None:
        """Two neighbours are stored together, since a lone half takes atomics."""
        code, pair = self._code, []
        *work, store = code.instructions
        is_plain = store.is_float and len(store.arguments) == 1
        is_pair = is_plain and code.shape[-1] == 2 and code.target.has_aligned_runs(2)
        for self._part in range(code.shape[-1]):
            self._indices[len(code.shape) - 1 :] = [self._literal(self._part)]
            if not is_pair:
                self._run(code.instructions)
                continue
            pair += [] if self._part else [self._address(store)]
            pair += self._to_store(self._run(work)[-store.arguments[0]])
        if is_pair:
            self._call("result_store2", *pair)

    def _run(self, instructions: Sequence[Instruction]) -> list[list[int]]:
        # Addresses come first, since they change with the input's shape and must not be literals.
        addresses = [self._address(each) if each.view else 0 for each in instructions]
        values: list[list[int]] = []
        for instruction, address in zip(instructions, addresses, strict=True):
            arguments = [values[-distance] for distance in instruction.arguments]
            values.append(self._evaluate(instruction, arguments, address))
        return values

    def _call(self, function: str, *arguments: int) -> int:
        return self._numbers.setdefault(
            (function, arguments), self._parameters + len(self._numbers)
        )

    def _literal(self, word: int) -> int:
        return self._call(LITERAL, word)

    def _parameter(self, meaning: Hashable, word: int) -> int:
        if not 0 <= word <= _WORD:
            raise UnsupportedError(f"a size or stride of {word} does not fit in 32 bits")
        if meaning not in self._pushed:
            words = self._linker.words
            if len(words) == self._linker.room:
                return self._literal(word)
            self._pushed[meaning] = len(words)
            words.append(word)
        return self._call("pushed", self._literal(self._pushed[meaning]))

    def _split(self, index: int, dims: range) -> list[int]:
        indices = []
        for dim in reversed(dims[1:]):
            size = self._parameter(("size", dim), self._code.shape[dim])
            indices.append(self._call("index_within", index, size))
            index = self._call("index_across", index, size)
        return [index, *reversed(indices)] if dims else []

    def _stride(self, view: View, dim: int) -> int:
        stride = view.strides[dim]
        return self._literal(1) if stride == 1 else self._parameter((dim, stride), stride)

    def _binding(self, instruction: Instruction, view: View) -> str:
        is_store = instruction.function == STORE
        return "result" if is_store else self._linker.name(view, self._operands[view.slot])

    def _address(self, instruction: Instruction) -> int:
        """The first component's address within the binding."""
        view = instruction.view
        assert view is not None
        offset = view.offset
        if instruction.function != POSITION:
            _, start, _ = self._linker.windows[self._binding(instruction, view)]
            _, dtype, _ = self._operands[view.slot]
            offset -= start * 8 // dtype.bits
        address = self._parameter(("offset", offset), offset) if offset else self._literal(0)
        for dim, stride in enumerate(view.strides):
            if stride:
                address = self._call(
                    "advance", address, self._indices[dim], self._stride(view, dim)
                )
        return address

    def _component_addresses(self, view: View, first: int, distances: list[list[int]]) -> list[int]:
        addresses = [first] * self._width
        if self._width > 1 and view.strides[-1]:
            stride = self._stride(view, len(view.strides) - 1)
            addresses[1:] = [
                self._call("advance", first, self._literal(component), stride)
                for component in (1, 2, 3)
            ]
        for distance in distances:
            reach = self._parameter(("reach", view.extra_reach), view.extra_reach)
            addresses = [
                self._call("displace", *pair, reach)
                for pair in zip(addresses, distance, strict=True)
            ]
        return addresses

    def _unpack(self, vector: int) -> list[int]:
        return [self._call(f"component_{component}", vector) for component in "xyzw"[: self._width]]

    def _evaluate(
        self, instruction: Instruction, arguments: list[list[int]], address: int
    ) -> list[int]:
        function, is_float, _, view, number = instruction
        if function == SAME:
            return arguments[0]
        if function == NUMBER:
            return [self._number(number, is_float)] * self._width
        if function == GATE:
            return [
                self._call(f"component_{'xyzw'[number % 4 + number // 4 * self._part]}", _GIVEN)
            ]
        if function == GIVEN:
            return self._unpack(_GIVEN) if is_float else [_GIVEN]
        if view is None:
            return [self._call(function, *component) for component in zip(*arguments, strict=True)]
        if function == POSITION:
            zero = self._literal(0)
            return [
                self._call("from_words", component, zero)
                for component in self._component_addresses(view, address, [])
            ]

        accessor, suffix = (
            f"{self._binding(instruction, view)}_{function}",
            "" if is_float else "_long",
        )
        distances = arguments if function == LOAD else arguments[1:]
        if function == STORE:
            arguments = [self._to_store(arguments[0])]
        if self._width == 4 and not distances and self._code.is_vector(view):
            if function == STORE:
                return [self._call(f"{accessor}4{suffix}", address, *arguments[0])]
            if is_float:
                return self._unpack(self._call(f"{accessor}4", address))
        stored = arguments[:1] if function == STORE else []
        components = zip(self._component_addresses(view, address, distances), *stored, strict=True)
        return [self._call(accessor + suffix, *component) for component in components]

    def _to_store(self, values: list[int]) -> list[int]:
        is_half = self._operands[self._code.target.slot][1] is DType.FLOAT16
        return list(map(self._for_packing, values)) if is_half else values

    def _for_packing(self, value: int) -> int:
        """Storing a half rounds it, so it need not be rounded before."""
        for (function, arguments), number in self._numbers.items():
            if number == value and function == "float_round_to_float16":
                return arguments[0]
        return value

    def _number(self, number: int, is_float: bool) -> int:
        if is_float:
            # Code rounds by adding a large number and taking it away. A driver that knew the two
            # for the same would drop both.
            meaning = (number, len(self._numbers)) if number & _MAGNITUDE in _ROUNDING else number
            bits = self._parameter(meaning, number)
            if meaning in self._pushed:
                self._linker.float_words.add(self._linker.first_word + self._pushed[meaning])
            return self._call("from_bits", bits)
        low, high = number & _WORD, number >> 32 & _WORD
        # A literal sign lets the driver drop most of the 64-bit arithmetic on indices.
        sign = self._literal(high) if high in (0, _WORD) else self._parameter(high, high)
        return self._call("from_words", self._parameter(low, low), sign)
