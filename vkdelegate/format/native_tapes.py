"""Executables as tapes of words, and the templates in which tapes share what they have in common.

`native.fbs` has the grammar.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkdelegate.format.blob_layout import float_to_bits
from vkdelegate.format.dtypes import DType
from vkdelegate.format.executable import BufferKind, BufferSpec, Executable, Port
from vkdelegate.format.native import Library, Resident, Rung

_WORD = 0xFFFFFFFF
NUMBER_TYPES = {bool: DType.BOOL, int: DType.INT64, float: DType.FLOAT32}


def bits_of(number: float) -> int:
    return float_to_bits(number) if isinstance(number, float) else int(number)


class Taper:
    """Turns one rung's executables into tapes, and gathers what those refer to."""

    def __init__(self, library: Library, rung: Rung, named_data: Mapping[str, memoryview]) -> None:
        self._library, self._residents, self._named_data = library, rung.residents, named_data
        self._indices: dict[str, int] = {}

    def tape(self, executable: Executable) -> bytes:
        for prepack in executable.prepacks:
            self._add_packed(prepack)
        words = array("I", [len(executable.buffers)])
        for buffer in executable.buffers:
            words.extend((buffer.kind, *_wide(self._index(buffer) if buffer.name else buffer.size)))
        for ports in (executable.inputs, executable.outputs):
            words.append(len(ports))
            for port in ports:
                words.extend(self._port(port, executable))
        messages, known = self._library.messages, self._library.pipelines
        for texts in (executable.faults, executable.overflows):
            words.extend([len(texts), *(messages.setdefault(t, len(messages)) for t in texts)])
        pipelines = [known.setdefault(each, len(known)) for each in executable.pipelines]
        words.append(len(executable.submissions))
        for stages in executable.submissions:
            words.append(len(stages))
            for stage in stages:
                words.append(len(stage))
                for each in stage:
                    head = pipelines[each.pipeline], *each.grid, *each.base, len(each.bindings)
                    words.extend(head)
                    for index, offset, size in each.bindings:
                        words.extend((index, *_wide(offset), *_wide(size)))
                    words.append(len(each.push) // 4)
                    words.frombytes(each.push)
        return words.tobytes()

    def _port(self, port: Port | float, executable: Executable) -> list[int]:
        if not isinstance(port, Port):
            return [1, NUMBER_TYPES[type(port)], *_wide(bits_of(port))]
        shape = [word for size in port.shape for word in _wide(size)]
        tensor = [port.dtype, len(port.shape), *shape, port.buffer, *_wide(port.offset)]
        if not (port.counts or port.is_number):
            return [0, *tensor]
        self._library.version = max(self._library.version, 2)
        if port.is_number:
            return [3, *tensor]
        host = [buffer.kind for buffer in executable.buffers].index(BufferKind.HOST)
        counts = [word for dim, offset in port.counts for word in (dim, host, *_wide(offset))]
        return [2, *tensor, len(port.counts), *counts]

    def _add_packed(self, prepack: Executable) -> None:
        (result,) = (prepack.buffers[p.buffer] for p in prepack.outputs if isinstance(p, Port))
        if result.name not in self._indices:
            for source in prepack.buffers:
                if source.name and source != result:
                    self._index(source)
            index = self._index(result)
            self._residents[index] = Resident(result, 0, self.tape(prepack))

    def _index(self, buffer: BufferSpec) -> int:
        if buffer.name not in self._indices:
            self._indices[buffer.name] = len(self._residents)
            size = len(self._named_data[buffer.data_key]) if buffer.data_key else 0
            self._residents.append(Resident(buffer, size, b""))
        return self._indices[buffer.name]


def _wide(number: int) -> tuple[int, int]:
    return number & _WORD, number >> 32 & _WORD


class Template(NamedTuple):
    words: bytes
    holes: list[tuple[int, int]]  # a position and its column
    cells: NDArray[np.uint32]  # a row for each tape

    @property
    def byte_size(self) -> int:
        return len(self.words) + 8 * len(self.holes) + self.cells.nbytes


def templates(tapes: Sequence[bytes]) -> tuple[list[Template], list[tuple[int, int]]]:
    """With the template and the row of each tape.

    Few words depend on the sizes, and a model's layers repeat those, so a row is short.
    """
    by_length: dict[int, list[int]] = defaultdict(list)
    for index, tape in enumerate(tapes):
        by_length[len(tape)].append(index)
    found: list[Template] = []
    variants = [(0, 0)] * len(tapes)
    for indices in by_length.values():
        waiting = iter(indices)
        for template in _smallest([tapes[index] for index in indices]):
            for row in range(len(template.cells)):
                variants[next(waiting)] = len(found), row
            found.append(template)
    return found, variants


def _smallest(tapes: list[bytes]) -> list[Template]:
    """Tapes that are cut into submissions at other places share little, and may do better apart."""
    whole = _template(tapes)
    if whole.cells.nbytes <= len(whole.words):
        return [whole]
    middle = len(tapes) // 2
    parts = _smallest(tapes[:middle]) + _smallest(tapes[middle:]) if middle else [whole]
    return parts if sum(each.byte_size for each in parts) < whole.byte_size else [whole]


def _template(tapes: list[bytes]) -> Template:
    rows = np.frombuffer(b"".join(tapes), np.uint32).reshape(len(tapes), -1)
    columns: dict[bytes, int] = {}
    holes = [
        (position, columns.setdefault(rows[:, position].tobytes(), len(columns)))
        for position in np.flatnonzero((rows != rows[0]).any(axis=0)).tolist()
    ]
    cells = np.frombuffer(b"".join(columns), np.uint32).reshape(len(columns), len(tapes))
    return Template(tapes[0], holes, cells.T)
