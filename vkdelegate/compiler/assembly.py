"""Turns a compute graph into an executable, in which buffers and pipelines go by number."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from vkdelegate.compiler import submissions
from vkdelegate.compiler.compute_graph import ComputeGraph
from vkdelegate.compiler.delivery import Lowered
from vkdelegate.compiler.nodes import DispatchNode, for_slices
from vkdelegate.format.executable import (
    BufferKind,
    BufferSpec,
    Dispatch,
    Executable,
    PipelineSpec,
    Port,
)
from vkdelegate.ir.tensor import BINDING_ALIGNMENT, Place, Storage, Tensor, round_up
from vkdelegate.ir.unread import Padded, Unread


def assemble(graph: ComputeGraph, data_keys: Mapping[Storage, str]) -> Executable:
    """`data_keys` has each weight and piece of state that is not packed. Adds no prepacks."""
    return _Assembly(graph, data_keys).executable()


class _Assembly:
    def __init__(self, graph: ComputeGraph, data_keys: Mapping[Storage, str]) -> None:
        self._graph = graph
        self._pipelines: dict[PipelineSpec, int] = {}
        self._buffers = [BufferSpec(BufferKind.ARENA, size) for size in graph.memory.arenas]
        self._addresses = dict(graph.memory.places)  # a buffer and an offset

        ends = _storages((*graph.inputs, *graph.outputs))
        storages = dict.fromkeys([*ends, *graph.storages])
        self._flagged = [node for node in graph.nodes if node.fault_flag in storages]
        self._pack(BufferKind.FLAGS, [node.fault_flag for node in self._flagged])
        tensors = [each.tensor if isinstance(each, Padded) else each for each in graph.outputs]
        for storage in [each.storage for each in tensors if isinstance(each, Tensor)]:
            if (
                storage.place is Place.HOST
                and storage.byte_size >= graph.target.tuning.least_lent_bytes
            ):
                self._pack(BufferKind.RESULT, [storage])
        on_host = [each for each in storages if each.place is Place.HOST]
        self._pack(BufferKind.HOST, [each for each in on_host if each not in self._addresses])
        for storage in storages:
            if storage not in self._addresses:
                self._addresses[storage] = len(self._buffers), 0
                self._buffers.append(_own_buffer(storage, data_keys))

    def executable(self) -> Executable:
        graph = self._graph
        stages = [
            [part for node in stage for part in self._dispatches(node)] for stage in graph.stages
        ]
        return Executable(
            self._buffers,
            list(self._pipelines),
            submissions.split(stages, graph.target),
            list(map(self._port, graph.inputs)),
            list(map(self._port, graph.outputs)),
            graph.faults,
            [_overflow_message(node.step.layer) for node in self._flagged],
            rest=graph.rest,
        )

    def _pack(self, kind: BufferKind, storages: list[Storage]) -> None:
        """Lays these end to end in one buffer."""
        size = 0
        for storage in storages:
            self._addresses[storage] = len(self._buffers), size
            size += round_up(storage.byte_size, BINDING_ALIGNMENT)
        if storages:
            self._buffers.append(BufferSpec(kind, size))

    def _dispatches(self, node: DispatchNode) -> list[tuple[Dispatch, float]]:
        """The node, in slices if it is long, each with its estimated work."""
        work = submissions.work_of(node)
        # A call that was stopped between slices would leave the counters wrong.
        count = 1 if node.step.scratch_bytes else submissions.slice_count(work, self._graph.target)
        pipeline = for_slices(node.pipeline) if count > 1 else node.pipeline
        bindings = []
        for storage, start, end, _ in node.bindings:
            buffer, offset = self._addresses[storage]
            bindings.append((buffer, offset + start, end - start))
        number = self._pipelines.setdefault(pipeline, len(self._pipelines))
        labels = node.step.layer, node.kernel, node.step.flops
        whole = Dispatch(number, bindings, node.push_bytes, node.grid, (0, 0), *labels)
        if count == 1:
            return [(whole, work)]
        return [(part, work / count) for part in submissions.sliced(whole, count)]

    def _port(self, value: Lowered) -> Port | bool | int | float:
        if not isinstance(value, Tensor | Padded | Unread):
            return value
        tensor = value if isinstance(value, Tensor) else value.tensor
        sizes = enumerate(value.sizes if isinstance(value, Padded) else ())
        counts = tuple(
            (dim, self._addresses[size.tensor.storage][1])
            for dim, size in sizes
            if isinstance(size, Unread)
        )
        place = self._addresses[tensor.storage]
        return Port(tensor.dtype, tensor.shape, *place, counts, isinstance(value, Unread))


def _storages(values: Iterable[Lowered]) -> Iterator[Storage]:
    for value in values:
        if isinstance(value, Padded | Unread):
            yield value.tensor.storage
            yield from _storages(value.sizes if isinstance(value, Padded) else ())
        elif isinstance(value, Tensor):
            yield value.storage


def _overflow_message(layer: str) -> str:
    place = f"in {layer}" if layer else "in the top module"
    return (
        f"a value {place} is beyond float16's 65,504, and only precision='fp16' made it float16. "
        "Export again with example inputs like these, with that module in keep_fp32, or with "
        "precision='fp32'"
    )


def _own_buffer(storage: Storage, data_keys: Mapping[Storage, str]) -> BufferSpec:
    if storage.place is Place.CALLER:
        return BufferSpec(BufferKind.CALLER, storage.byte_size)
    if storage.place is Place.STATE:
        return BufferSpec(
            BufferKind.STATE, storage.byte_size, storage.name, data_keys.get(storage, "")
        )
    if storage in data_keys:
        return BufferSpec(BufferKind.WEIGHT, storage.byte_size, storage.name, data_keys[storage])
    return BufferSpec(BufferKind.PACKED, storage.byte_size, storage.name)
