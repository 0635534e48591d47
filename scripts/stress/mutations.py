"""Seeded ways to damage a valid file.

A checksum would catch nearly all damage to a graph, so most of these set it right again.
"""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from random import Random

from vkdelegate.format import blob_layout, pte, pte_reader
from vkdelegate.format.blob import read_graph, write_graph
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Extent, Graph, Ref, Role
from vkdelegate.format.source import Source
from vkdelegate.ops import OPERATORS

_INTEGERS = (-2, -1, 0, 1, 2, 3, 5, 8, 255, 4097, 2**16, 2**31 - 1, 2**31, 2**32 + 1, -(2**31))
_ODDITIES: tuple[Argument, ...] = (
    *(None, True, False, (), "", "\x1b[2J"),
    *(0.0, -1.5, 1e30, math.inf, math.nan, 2**63 - 1, -(2**63)),
)


def truncate(random: Random, file: bytes) -> bytes:
    return file[: random.randrange(len(file))]


def change_anywhere(random: Random, file: bytes) -> bytes:
    return _change_bytes(random, file, range(len(file)))


def change_container(random: Random, program: bytes) -> bytes:
    (size,) = struct.unpack_from("<Q", program, 16)  # of the flatbuffer before the segments
    return _change_bytes(random, program, range(size))


def change_blob(random: Random, program: bytes) -> bytes:
    span, header = random.choice(_blobs(program)), blob_layout.HEADER.size
    changed = bytearray(_change_bytes(random, program, span))
    if program.startswith(blob_layout.MAGIC, span.start):
        checksum = zlib.crc32(changed[span.start + header : span.stop])
        struct.pack_into("<I", changed, span.start + header - 4, checksum)
    return bytes(changed)


def change_graph(random: Random, program: bytes) -> bytes:
    """Leaves a graph that is well formed, but calls its operators wrongly."""
    span = random.choice(_blobs(program))
    if not program.startswith(blob_layout.MAGIC, span.start):
        return change_blob(random, program)
    while True:
        graph = read_graph(program[span.start : span.stop])
        # Dropping the names makes room for whatever grows.
        graph.nodes = [replace(node, layer="", source="") for node in graph.nodes]
        for _ in range(random.choice((1, 1, 2))):
            random.choice(_GRAPH_CHANGES)(random, graph)
        with suppress(struct.error):  # a number that the format cannot hold
            if len(blob := write_graph(graph)) <= len(span):
                return program[: span.start] + blob + program[span.start + len(blob) :]


OF_PROGRAMS: dict[Callable[[Random, bytes], bytes], int] = {  # with how often each is picked
    truncate: 1,
    change_anywhere: 1,
    change_container: 6,
    change_blob: 4,
    change_graph: 8,
}
OF_DATA: dict[Callable[[Random, bytes], bytes], int] = {truncate: 1, change_anywhere: 4}


@cache
def _blobs(program: bytes) -> list[range]:
    methods = pte_reader.read_program(Source(program)).methods.values()
    calls = [call for method in methods for call in method.instructions]
    blobs = [bytes(call.blob) for call in calls if isinstance(call, pte.DelegateCall)]
    return [range(program.index(blob), program.index(blob) + len(blob)) for blob in blobs]


def _change_bytes(random: Random, file: bytes, span: range) -> bytes:
    changed = bytearray(file)
    for _ in range(random.choice((1, 1, 2, 8))):
        at, kind = random.choice(span), random.randrange(4)
        word = min(at & ~3, len(file) - 4)
        if kind == 0:
            changed[at] ^= 1 << random.randrange(8)
        elif kind == 1:
            changed[at] = random.randrange(256)
        else:
            (old,) = struct.unpack_from("<I", changed, word)
            new = random.choice(_INTEGERS) if kind == 2 else old + random.choice((-4, -1, 1, 4))
            struct.pack_into("<I", changed, word, new % 2**32)
    return bytes(changed)


def _integer(random: Random, old: int) -> int:
    return random.choice((old - 1, old + 1, 2 * old, -old, *random.choices(_INTEGERS, k=4)))


def _argument(random: Random, old: Argument, defined: list[int]) -> Argument:
    if random.random() < 0.15:
        return random.choice((*_ODDITIES, Ref(random.choice(defined)), (old,)))
    match old:
        case tuple() if old and random.random() < 0.2:
            return random.choice((old[1:], old + old[:1], old[::-1]))
        case tuple() if old:
            at = random.randrange(len(old))
            return (*old[:at], _argument(random, old[at], defined), *old[at + 1 :])
        case Ref():
            return Ref(random.choice(defined))
        case bool():
            return not old
        case DType():
            return random.choice(list(DType))
        case int():
            return _integer(random, old)
    return random.choice((*_ODDITIES, *_INTEGERS))


def _change_argument(random: Random, graph: Graph) -> None:
    at = random.randrange(len(graph.nodes))
    defined = graph.inputs + [index for node in graph.nodes[:at] for index in node.outputs]
    defined += [index for index, value in enumerate(graph.values) if value.role is Role.STATE]
    defined += [index for index, value in enumerate(graph.values) if value.data_key]
    args = _argument(random, graph.nodes[at].args, defined)
    if isinstance(args, tuple):
        graph.nodes[at] = replace(graph.nodes[at], args=args)


def _change_operator(random: Random, graph: Graph) -> None:
    at = random.randrange(len(graph.nodes))
    node = graph.nodes[at]
    # One that takes as many arguments gets further than most.
    alike = [name for name, each in OPERATORS.items() if _arity(each.lower) == len(node.args)]
    op = random.choice(sorted(alike if alike and random.random() < 0.7 else OPERATORS))
    graph.nodes[at] = replace(node, op=op, half=random.random() < 0.3)


def _arity(lower: Callable[..., object]) -> int:
    return lower.__code__.co_argcount - 1 if hasattr(lower, "__code__") else 0


def _change_value(random: Random, graph: Graph) -> None:
    at = random.randrange(len(graph.values))
    value, other = graph.values[at], random.choice(graph.values)
    shape, dim = list(value.shape), random.randrange(len(value.shape) + 1)
    shape[dim : dim + 1] = [random.choice((*_INTEGERS, Extent(0, 2, -1)))]
    graph.values[at] = random.choice(
        (
            replace(value, shape=tuple(shape)),
            replace(value, shape=value.shape[::-1]),
            replace(value, shape=other.shape, data_key=other.data_key),
            replace(value, dtype=random.choice(list(DType))),
            replace(value, stored=random.choice(list(DType))),
            replace(value, role=random.choice(list(Role))),
        )
    )


def _change_ends(random: Random, graph: Graph) -> None:
    index = random.randrange(len(graph.values))
    if graph.updates and random.random() < 0.5:
        graph.updates[0] = graph.updates[0][0], index
    elif random.random() < 0.2:
        random.shuffle(graph.inputs)
    else:
        graph.outputs[random.randrange(len(graph.outputs))] = index


_GRAPH_CHANGES = (*[_change_argument] * 6, *[_change_operator] * 2, _change_value, _change_ends)
