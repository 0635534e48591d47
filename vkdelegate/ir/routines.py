"""Turns a step's chains into the routines that are linked into its shader."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.glsl.link import LITERAL, Program, Routine, Statement, link
from vkdelegate.glsl.module import load_module
from vkdelegate.ir.features import Features
from vkdelegate.ir.form import (
    GIVEN,
    LOAD,
    NUMBER,
    POSITION,
    SAME,
    STORE,
    Form,
    Instruction,
    View,
    remembered,
)
from vkdelegate.ir.step import Step, operand_key
from vkdelegate.ir.tensor import Storage, window_of

_WORD = 0xFFFFFFFF
_ROW, _COLUMN, _GIVEN = range(3)  # a stub's parameters

# For stubs that a kernel mentions, but that its specialization constants switch off.
_IDLE: dict[str, tuple[Statement, ...]] = {
    "fetch_lanes": ((LITERAL, (0,)), ("from_bits", (2,)), ("join_lanes", (3, 3, 3, 3))),
    "fetch_long": ((LITERAL, (0,)), ("from_words", (2, 2))),
    "emit_lanes": (),
    "emit_long": (),
}

# All that a routine depends on of a storage: which it is, its type, and whether it binds whole.
_Operand = tuple[int, DType, bool]
_Outline = tuple[Form, tuple[_Operand, ...]]


class LinkedChains(NamedTuple):
    """A step's shader with its chains, and the bindings and push constants that they refer to."""

    program: Program
    windows: dict[str, tuple[Storage, int, int]]  # the bytes that each binding covers
    words: Sequence[int]


def link_chains(step: Step, features: Features) -> LinkedChains:
    source, sink = step.source, step.sink
    first = source.storages if source else ()
    storages = first + (sink.storages if sink else ())
    limit = features.max_binding_bytes
    operands = tuple([(storages.index(s), s.dtype, s.byte_size <= limit) for s in storages])
    linker = _link(
        step.shader,
        source and (source.form, operands[: len(first)]),
        sink and (sink.form, operands[len(first) :]),
    )
    windows = {
        name: (storages[at], start, end) for name, (at, start, end) in linker.windows.items()
    }
    return LinkedChains(linker.program, windows, linker.words)


class _Linker:
    """Sizes, strides and scalars take the `room` words that the shader's block leaves for them. Any
    beyond that become literals, which costs a pipeline for each value but sets no limit."""

    def __init__(self, shader: str, source: _Outline | None, sink: _Outline | None) -> None:
        module = load_module(shader)
        self.room = module.fields["chain"].length or 0 if "chain" in module.fields else 0
        self.words: list[int] = []
        self.windows: dict[str, tuple[int, int, int]] = {}  # an operand's identity, and its bytes
        self._names: dict[Hashable, str] = {}
        for form, operands in filter(None, (source, sink)):
            for view in form.loads:
                self._cover(self.name(view, operands[view.slot]), form, view, operands[view.slot])
        if sink:
            form, operands = sink
            self._cover("result", form, form.target, operands[form.target.slot])

        bodies = dict(_IDLE)
        if source:
            is_float = source[0].code[-1].is_float
            writer = _Writer(self, source, is_float, 2)
            bodies["fetch_lanes" if is_float else "fetch_long"] = writer.write()
        if sink:
            is_float = all(each.is_float for each in sink[0].code if each.function == GIVEN)
            writer = _Writer(self, sink, is_float, 3)
            bodies["emit_lanes" if is_float else "emit_long"] = writer.write()
        routines = [
            Routine(stub, body) for stub, body in bodies.items() if stub in module.functions
        ]
        self.program = link(shader, tuple(routines))
        self.words += [0] * (self.room - len(self.words))

    def name(self, view: View, operand: _Operand) -> str:
        """A load's binding."""
        identity, _, binds_whole = operand
        key = operand_key(identity, view, binds_whole)
        return self._names.setdefault(key, f"operand{len(self._names)}")

    def _cover(self, name: str, form: Form, view: View, operand: _Operand) -> None:
        identity, dtype, _ = operand
        start, end = window_of(dtype, view.offset, view.last(form.shape))
        _, known_start, known_end = self.windows.get(name, (0, start, end))
        self.windows[name] = identity, min(start, known_start), max(end, known_end)


_link = remembered(_Linker)


class _Writer:
    """Writes one routine. Values are numbered as `link` numbers them; most come one per lane."""

    def __init__(
        self, linker: _Linker, outline: _Outline, has_lanes: bool, parameters: int
    ) -> None:
        form, self._operands = outline
        self._linker, self._form, self._parameters = linker, form, parameters
        self._lanes = form.lanes if has_lanes else 1
        self._has_lanes = has_lanes
        self._numbers: dict[Statement, int] = {}
        self._pushed: dict[Hashable, int] = {}
        self._indices = self._split(_ROW, range(form.row_rank))
        self._indices += self._split(_COLUMN, range(form.row_rank, len(form.shape)))

    def write(self) -> tuple[Statement, ...]:
        code = self._form.code
        # Addresses come first, since they change with the input's shape and must not be literals.
        addresses = [self._address(each) if each.view else 0 for each in code]
        values: list[list[int]] = []
        for instruction, address in zip(code, addresses, strict=True):
            arguments = [values[-distance] for distance in instruction.arguments]
            values.append(self._evaluate(instruction, arguments, address))
        if code[-1].function == STORE:
            return tuple(self._numbers)
        result = (
            ("join_lanes", (*values[-1] * 4,)[:4])
            if self._has_lanes
            else ("same_long", (values[-1][0],))
        )
        return (*self._numbers, result)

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
            self._pushed[meaning] = self._call("pushed", self._literal(len(words)))
            words.append(word)
        return self._pushed[meaning]

    def _split(self, index: int, dims: range) -> list[int]:
        indices = []
        for dim in reversed(dims[1:]):
            size = self._parameter(("size", dim), self._form.shape[dim])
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
        """The first lane's address within the binding."""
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

    def _lane_addresses(self, view: View, first: int, distances: list[list[int]]) -> list[int]:
        addresses = [first] * self._lanes
        if self._lanes > 1 and view.strides[-1]:
            stride = self._stride(view, len(view.strides) - 1)
            addresses[1:] = [
                self._call("advance", first, self._literal(lane), stride) for lane in (1, 2, 3)
            ]
        for distance in distances:
            reach = self._parameter(("reach", view.extra_reach), view.extra_reach)
            addresses = [
                self._call("displace", *pair, reach)
                for pair in zip(addresses, distance, strict=True)
            ]
        return addresses

    def _unpack(self, vector: int) -> list[int]:
        return [self._call(f"lane_{lane}", vector) for lane in "xyzw"[: self._lanes]]

    def _evaluate(
        self, instruction: Instruction, arguments: list[list[int]], address: int
    ) -> list[int]:
        function, is_float, _, view, number = instruction
        if function == SAME:
            return arguments[0]
        if function == NUMBER:
            return [self._number(number, is_float)] * self._lanes
        if function == GIVEN:
            return self._unpack(_GIVEN) if is_float else [_GIVEN]
        if view is None:
            return [self._call(function, *lane) for lane in zip(*arguments, strict=True)]
        if function == POSITION:
            zero = self._literal(0)
            return [
                self._call("from_words", lane, zero)
                for lane in self._lane_addresses(view, address, [])
            ]

        accessor, suffix = (
            f"{self._binding(instruction, view)}_{function}",
            "" if is_float else "_long",
        )
        distances = arguments if function == LOAD else arguments[1:]
        if function == STORE and self._operands[view.slot][1] is DType.FLOAT16:
            arguments = [[self._for_packing(lane) for lane in arguments[0]]]
        if self._lanes == 4 and not distances and self._form.is_vector(view):
            if function == STORE:
                return [self._call(f"{accessor}4{suffix}", address, *arguments[0])]
            if is_float:
                return self._unpack(self._call(f"{accessor}4", address))
        stored = arguments[:1] if function == STORE else []
        lanes = zip(self._lane_addresses(view, address, distances), *stored, strict=True)
        return [self._call(accessor + suffix, *lane) for lane in lanes]

    def _for_packing(self, value: int) -> int:
        """Where storing a half rounds it exactly, it need not be rounded before."""
        for (function, arguments), number in self._numbers.items():
            if number == value and function == "float_round_to_float16":
                return self._call("round_for_packing", *arguments)
        return value

    def _number(self, number: int, is_float: bool) -> int:
        if is_float:
            return self._call("from_bits", self._parameter(number, number))
        low, high = number & _WORD, number >> 32 & _WORD
        # A literal sign lets the driver drop most of the 64-bit arithmetic on indices.
        sign = self._literal(high) if high in (0, _WORD) else self._parameter(high, high)
        return self._call("from_words", self._parameter(low, low), sign)
