"""The constants and the state of one loaded file, which all its methods share."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.compiler.compute_graph import ComputeGraph
from vkdelegate.compiler.nodes import PrepackNode
from vkdelegate.errors import FormatError
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Role, Value
from vkdelegate.ir.builder import Prepacks
from vkdelegate.ir.tensor import Place, Storage, Tensor
from vkdelegate.runtime.progress import Progress
from vkdelegate.vk import staging
from vkdelegate.vk.device import Device
from vkdelegate.vk.memory import Allocation

_PREPACK_BATCH_BYTES = 256 << 20  # bounds the memory held twice, as stored and as packed


class Weights:
    """A weight reaches the device when it is first needed, and only in the form that is."""

    def __init__(self, device: Device, named_data: Mapping[str, memoryview]) -> None:
        self.device = device
        self.prepacks = Prepacks()
        self.lock = threading.RLock()  # held for each call, since methods share state
        self.resident: dict[Storage, Allocation] = {}
        self.calls: list[tuple[Any, list[Any]]] | None = None  # tools collect delegate calls here
        self.named_data = named_data
        self._storages: dict[Hashable, Storage] = {}
        self._keys: dict[Storage, str] = {}

    def tensor(self, value: Value) -> Tensor:
        shape = tuple(size for size in value.shape if isinstance(size, int))
        stored = value.dtype if value.stored is None else value.stored
        if len(shape) != len(value.shape) or stored.is_float != value.dtype.is_float:
            raise FormatError(
                f"The file is damaged: {value.name!r} has an impossible shape or type."
            )
        is_state = value.role is Role.STATE
        storage = Storage(stored, prod(shape), Place.STATE if is_state else Place.WEIGHT)
        identity = value.name if is_state else (value.data_key, stored, storage.count)
        if identity not in self._storages and (value.data_key or not is_state):
            self._check_data(value, storage)
            self._keys[storage] = value.data_key
        shared = self._storages.setdefault(identity, storage)
        if shared.count != storage.count or shared.dtype.is_float != stored.is_float:
            raise FormatError(f"The file's methods disagree about the state {value.name!r}.")
        return Tensor(shared, value.dtype, shape)

    def _check_data(self, value: Value, storage: Storage) -> None:
        if value.data_key not in self.named_data:
            raise FormatError(
                f"The weight {value.name!r} is not in the file. If the model was exported with "
                "external weights, load it with its .ptd file."
            )
        data = np.frombuffer(self.named_data[value.data_key], np.uint8)
        if len(data) != (needed := storage.dtype.byte_size(storage.count)):
            raise FormatError(
                f"The file is damaged: {value.name!r} has {len(data)} bytes, not {needed}."
            )
        # Operators count on booleans being 0 or 1, and turn them into indices.
        if storage.dtype is DType.BOOL and data.max(initial=0) > 1:
            raise FormatError(f"The file is damaged: {value.name!r} is not all 0 and 1.")
        if storage.dtype is DType.BOOL and storage.place is Place.WEIGHT:
            storage.is_all_true = bool(data.all())

    def require(self, storages: Iterable[Storage]) -> None:
        """Puts these weights and this state on the device, unless they are there already."""
        missing = [
            each
            for each in storages
            if each.place in (Place.WEIGHT, Place.STATE) and each not in self.resident
        ]
        if missing:
            with Progress(self._bytes_to_read(missing)) as progress, ExitStack() as undo:
                self.resident |= self._make(missing, progress, undo)
                undo.pop_all()

    def _bytes_to_read(self, storages: list[Storage]) -> int:
        waiting, seen, total = storages.copy(), set(storages), 0
        while waiting:
            storage = waiting.pop()
            total += storage.byte_size if storage in self._keys else 0
            sources = PrepackNode(storage, self.prepacks.steps.get(storage, [])).sources() - seen
            seen |= sources
            waiting += [source for source in sources if source not in self.resident]
        return total

    def _allocate(self, sizes: list[int], purpose: str, held: ExitStack) -> list[Allocation]:
        allocations = self.device.memory.allocate_all(sizes, purpose)
        for allocation in allocations:
            held.callback(allocation.free)
        return allocations

    def _make(
        self, storages: list[Storage], progress: Progress, held: ExitStack
    ) -> dict[Storage, Allocation]:
        """Closing `held` frees the results."""
        sizes = [storage.byte_size for storage in storages]
        made = dict(zip(storages, self._allocate(sizes, "The model's weights", held), strict=True))
        steps = self.prepacks.steps
        done = {each: made[each] for each in storages if each not in steps}
        transfers = [(self._bytes(each), memory) for each, memory in done.items()]
        staging.upload(self.device, transfers, progress.advance)
        # Recipes are listed in the order in which they were met, so each follows its sources.
        derived = [PrepackNode(each, steps[each]) for each in steps if each in made]
        batch: list[PrepackNode] = []
        size = 0
        for node in derived:
            batch.append(node)
            size += max(node.result.byte_size, sum(each.byte_size for each in node.sources()))
            done[node.result] = made[node.result]
            if size >= _PREPACK_BATCH_BYTES or node is derived[-1]:
                self._prepack(batch, self.resident | done, progress)
                batch, size = [], 0
        return made

    def _prepack(
        self, nodes: list[PrepackNode], present: dict[Storage, Allocation], progress: Progress
    ) -> None:
        sources = dict.fromkeys(source for node in nodes for source in node.sources())
        graph = ComputeGraph(self.device.features, [step for node in nodes for step in node.steps])
        with ExitStack() as held:
            present |= self._make([each for each in sources if each not in present], progress, held)
            arenas = self._allocate(graph.memory.arenas, "Weights that are being packed", held)
            addresses = {storage: (memory, 0) for storage, memory in present.items()}
            for commands in graph.record(self.device, arenas, addresses):
                commands.run()

    def _bytes(self, storage: Storage) -> NDArray[np.uint8] | None:
        return (
            np.frombuffer(self.named_data[self._keys[storage]], np.uint8)
            if storage in self._keys
            else None
        )

    def reset_state(self) -> None:
        with self.lock:
            state = [
                (self._bytes(each), memory)
                for each, memory in self.resident.items()
                if each.place is Place.STATE
            ]
            staging.upload(self.device, state)

    def close(self) -> None:
        with self.lock:
            while self.resident:
                self.resident.popitem()[1].free()
            self.named_data = {}
