"""Lets the parts of a concatenation be made in their places in it, with no copy.

`cat` is lowered to a copy of each part. Fusion makes such a copy the sink of the part's kernel, but
only if nothing else reads the part. So this pass sends the other readers to the concatenation.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from math import prod
from typing import NamedTuple

from vkdelegate.format.target import Features
from vkdelegate.ir.chain import Chain, Flattened
from vkdelegate.ir.chain_code import LOAD
from vkdelegate.ir.splice import splice
from vkdelegate.ir.step import POINTWISE, Step, binds_within_limits
from vkdelegate.ir.tensor import Place, Storage, Tensor


class _Placed(NamedTuple):
    """A step that copies a whole storage to `rows` runs of elements, `pitch` apart."""

    position: int
    part: Storage
    joined: Storage
    offset: int
    rows: int
    pitch: int


def place_parts(steps: list[Step], features: Features) -> list[Step]:
    copies = [copy for at, step in enumerate(steps) if (copy := _as_copy(at, step))]
    return _Joiner(steps, copies, features).run() if copies else steps


def _as_copy(position: int, step: Step) -> _Placed | None:
    if step.shader != POINTWISE or not step.sink or len(step.sink.code.instructions) != 2:
        return None
    if step.scope.guard is not None:  # it may not run, and so cannot serve the other readers
        return None
    chain, (load, _) = step.sink, step.sink.code.instructions
    if load.function != LOAD or load.view is None or len(chain.shape) not in (1, 2):
        return None
    (part,), joined, target = chain.loaded(), chain.stored, chain.code.target
    is_whole = load.view.strides == (chain.shape[-1], 1)[-len(chain.shape) :]
    if not (
        part.place is joined.place is Place.ACTIVATION
        and is_whole
        and target.strides[-1] == 1
        and prod(chain.shape) == part.count < joined.count
        and part.dtype is joined.dtype
    ):
        return None
    rows = prod(chain.shape[:-1])
    return _Placed(position, part, joined, target.offset, rows, joined.count // rows)


class _Joiner:
    def __init__(self, steps: list[Step], copies: list[_Placed], features: Features) -> None:
        self._steps: list[list[Step]] = [[step] for step in steps]
        self._features = features
        self._writers: dict[Storage, list[int]] = defaultdict(list)
        self._readers: dict[Storage, list[int]] = defaultdict(list)
        for position, step in enumerate(steps):
            for storage in step.writes():
                self._writers[storage].append(position)
            for storage in step.reads():
                self._readers[storage].append(position)
        parts: dict[Storage, list[_Placed]] = defaultdict(list)
        for copy in copies:
            parts[copy.joined].append(copy)
        self._joins = {joined: own for joined, own in parts.items() if self._is_join(joined, own)}

    def run(self) -> list[Step]:
        homes: dict[Storage, _Placed] = {}  # each part's place in the last join that holds it
        for joined, copies in reversed(self._joins.items()):
            if not self._view_in_home(joined, copies, homes):
                homes = {copy.part: copy for copy in copies} | homes
        for copy in homes.values():
            self._move_home(copy)
        return [step for steps in self._steps for step in steps]

    def _is_join(self, joined: Storage, copies: list[_Placed]) -> bool:
        """Whether these copies alone fill it, each element once, from parts that never change."""
        end = 0
        for copy in copies:
            target = self._steps[copy.position][0].chains[0].code.target
            is_next = (copy.offset, copy.rows) == (end, copies[0].rows)
            is_settled = max(self._writers[copy.part], default=copy.position) < copy.position
            if not (is_next and is_settled and target.strides[:-1] in ((), (copy.pitch,))):
                return False
            end += copy.part.count // copy.rows
        is_alone = len(copies) == len(self._writers[joined])
        fits = joined.byte_size <= self._features.max_binding_bytes
        return is_alone and fits and end == copies[0].pitch

    def _view_in_home(
        self, joined: Storage, copies: list[_Placed], homes: dict[Storage, _Placed]
    ) -> bool:
        """Makes a join one copy of part of a later one, as each of a dense block's is."""
        first = homes.get(copies[0].part)
        if first is None or any(
            (home := homes.get(copy.part)) is None
            or (home.joined, home.rows) != (first.joined, copy.rows)
            or home.offset != first.offset + copy.offset
            for copy in copies
        ):
            return False
        last = copies[-1].position
        whole = replace(self._steps[last][0], sink=_copy_back(first, joined))
        for copy in copies:
            self._steps[copy.position] = []
            self._readers[copy.part].remove(copy.position)
        self._steps[last] = [whole]
        return True

    def _move_home(self, copy: _Placed) -> None:
        """Copies a part as soon as it is made, and has its other readers read it from there."""
        made = self._writers[copy.part][-1]
        self._steps[made].append(self._steps[copy.position].pop(0))
        back, redirected = _copy_back(copy, copy.part), {}
        for position in self._readers[copy.part]:
            if position == copy.position:
                continue
            if position <= made or not (reader := self._redirected(position, copy.part, back)):
                return  # the part must exist for this reader, so the others may as well read it
            redirected[position] = reader
        for position, reader in redirected.items():
            self._steps[position][0] = reader

    def _redirected(self, position: int, part: Storage, back: Chain) -> Step | None:
        """The step at `position`, with `back` in place of its loads of the part."""
        if not self._steps[position]:
            return None
        reader = self._steps[position][0].copy()
        bound = [tensor.storage for tensor in (reader.inputs | reader.outputs).values()]
        if part in bound or part not in reader.reads() or _as_copy(position, reader):
            return None
        for name in ("source", "sink"):
            chain = getattr(reader, name)
            if chain and part in chain.loaded():
                spliced = splice(chain, part, back)
                if spliced is None or spliced.code.width < chain.code.width:
                    return None
                setattr(reader, name, spliced)
        fits = binds_within_limits(reader, reader.source, reader.sink, self._features)
        return reader if fits else None


def _copy_back(start: _Placed, storage: Storage) -> Chain:
    """The chain that fills `storage` from the rows of a join, from where a part starts."""
    shape = start.rows, storage.count // start.rows
    rows = Tensor(start.joined, storage.dtype, shape, (start.pitch, 1), start.offset)
    return Flattened(shape, [rows]).storing(Tensor(storage, storage.dtype, shape)).coalesced()
