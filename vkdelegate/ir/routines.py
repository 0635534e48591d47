"""Turns a step's chains into the routines that are linked into its shader."""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable
from typing import NamedTuple

from vkdelegate.errors import UnsupportedError
from vkdelegate.glsl.link import LITERAL, Routine, Statement
from vkdelegate.ir.chain import GIVEN, LOAD, NUMBER, POSITION, SAME, STORE, Chain, Instruction, View
from vkdelegate.ir.features import Features
from vkdelegate.ir.step import Step, operand_key
from vkdelegate.ir.tensor import Storage

_WORD = 0xFFFFFFFF
_ROW, _COLUMN, _GIVEN = range(3)  # a stub's parameters
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103

# For stubs that a kernel mentions, but that its specialization constants switch off.
_IDLE: dict[str, tuple[Statement, ...]] = {
    "fetch_lanes": ((LITERAL, (0,)), ("from_bits", (2,)), ("join_lanes", (3, 3, 3, 3))),
    "fetch_long": ((LITERAL, (0,)), ("from_words", (2, 2))),
    "emit_lanes": (),
    "emit_long": (),
}

_MOST_REMEMBERED = 512
_written: dict[Hashable, tuple[tuple[Routine, ...], list[int]]] = {}


class Window(NamedTuple):
    """The bytes of a storage that one binding covers."""

    storage: Storage
    start: int
    end: int


class LinkedChains:
    """A step's routines, with the bindings and the push constants that they refer to.

    Sizes, strides and scalars take the `room` words that the shader's block leaves for them. Any
    beyond that become literals, which costs a pipeline for each value but sets no limit.
    """

    def __init__(self, step: Step, features: Features, room: int) -> None:
        self.features, self.room = features, room
        self.words: list[int] = []
        self.windows: dict[str, Window] = {}
        self.names: dict[Hashable, str] = {}
        for chain in step.chains:
            for _, view in chain.loads():
                name = self.names.setdefault(
                    operand_key(view, features), f"operand{len(self.names)}"
                )
                self._cover(name, view, chain)
        if step.sink:
            self._cover("result", step.sink.target, step.sink)
        # A model's layers repeat, with the same chains over other storages.
        key = room, *[chain and self._outline(chain) for chain in (step.source, step.sink)]
        written = _written.get(key)
        if written is None:
            if len(_written) >= _MOST_REMEMBERED:
                _written.clear()
            written = _written[key] = self._write(step), self.words
        self.routines, self.words = written

    def binding(self, instruction: Instruction, view: View) -> str:
        is_store = instruction.function == STORE
        return "result" if is_store else self.names[operand_key(view, self.features)]

    def offset(self, instruction: Instruction, view: View) -> int:
        """Where the view starts within its binding."""
        if not view.storage:
            return view.offset
        start = self.windows[self.binding(instruction, view)].start
        return view.offset - start * 8 // view.storage.dtype.bits

    def _outline(self, chain: Chain) -> Hashable:
        """All that a chain's routine depends on."""
        code: list[Hashable] = []
        for each in chain.code:
            if view := each.view:
                name = view.storage and self.binding(each, view)
                code.append((*each[:3], name, self.offset(each, view), view[1:]))
            else:
                code.append((*each[:3], repr(each.number)))  # 0.0 and -0.0 are equal
        return chain.shape, chain.row_rank, tuple(code)

    def _write(self, step: Step) -> tuple[Routine, ...]:
        bodies = dict(_IDLE)
        if step.source:
            is_float = step.source.code[-1].is_float
            writer = _Writer(self, step.source, is_float, 2)
            bodies["fetch_lanes" if is_float else "fetch_long"] = writer.write()
        if step.sink:
            is_float = all(each.is_float for each in step.sink.code if each.function == GIVEN)
            writer = _Writer(self, step.sink, is_float, 3)
            bodies["emit_lanes" if is_float else "emit_long"] = writer.write()
        return tuple(Routine(*item) for item in bodies.items())

    def _cover(self, name: str, view: View, chain: Chain) -> None:
        assert view.storage is not None
        start, end = view.window(chain.shape)
        if known := self.windows.get(name):
            start, end = min(start, known.start), max(end, known.end)
        self.windows[name] = Window(view.storage, start, end)


class _Writer:
    """Writes one routine. Values are numbered as `link` numbers them; most come one per lane."""

    def __init__(
        self, linked: LinkedChains, chain: Chain, has_lanes: bool, parameters: int
    ) -> None:
        self._linked, self._chain, self._parameters = linked, chain, parameters
        self._lanes = chain.lanes if has_lanes else 1
        self._has_lanes = has_lanes
        self._numbers: dict[Statement, int] = {}
        self._pushed: dict[Hashable, int] = {}
        self._indices = self._split(_ROW, range(chain.row_rank))
        self._indices += self._split(_COLUMN, range(chain.row_rank, len(chain.shape)))

    def write(self) -> tuple[Statement, ...]:
        code = self._chain.code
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
            words = self._linked.words
            if len(words) == self._linked.room:
                return self._literal(word)
            self._pushed[meaning] = self._call("pushed", self._literal(len(words)))
            words.append(word)
        return self._pushed[meaning]

    def _split(self, index: int, dims: range) -> list[int]:
        indices = []
        for dim in reversed(dims[1:]):
            size = self._parameter(("size", dim), self._chain.shape[dim])
            indices.append(self._call("index_within", index, size))
            index = self._call("index_across", index, size)
        return [index, *reversed(indices)] if dims else []

    def _stride(self, view: View, dim: int) -> int:
        stride = view.strides[dim]
        return self._literal(1) if stride == 1 else self._parameter((dim, stride), stride)

    def _address(self, instruction: Instruction) -> int:
        """The first lane's address within the binding."""
        view = instruction.view
        assert view is not None
        offset = self._linked.offset(instruction, view)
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
            return [self._number(number)] * self._lanes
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
            f"{self._linked.binding(instruction, view)}_{function}",
            "" if is_float else "_long",
        )
        distances = arguments if function == LOAD else arguments[1:]
        if self._lanes == 4 and not distances and self._chain.is_vector(view):
            if function == STORE:
                return [self._call(f"{accessor}4{suffix}", address, *arguments[0])]
            if is_float:
                return self._unpack(self._call(f"{accessor}4", address))
        stored = arguments[:1] if function == STORE else []
        lanes = zip(self._lane_addresses(view, address, distances), *stored, strict=True)
        return [self._call(accessor + suffix, *lane) for lane in lanes]

    def _number(self, number: int | float) -> int:
        if isinstance(number, float):
            finite = math.copysign(math.inf, number) if abs(number) >= _FLOAT32_OVERFLOW else number
            (bits,) = struct.unpack("=I", struct.pack("=f", finite))
            return self._call("from_bits", self._parameter(bits, bits))
        low, high = number & _WORD, number >> 32 & _WORD
        # A literal sign lets the driver drop most of the 64-bit arithmetic on indices.
        sign = self._literal(high) if high in (0, _WORD) else self._parameter(high, high)
        return self._call("from_words", self._parameter(low, low), sign)
