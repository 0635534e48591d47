"""Ties each launch of a body to its guard, the word that says whether the body runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from vkdelegate.compiler.nodes import Binding, DispatchNode
from vkdelegate.errors import UnsupportedError
from vkdelegate.format.target import Target
from vkdelegate.glsl.guards import with_guard
from vkdelegate.glsl.module import load_module
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.tensor import BINDING_ALIGNMENT, VECTOR_BYTES, Place, Storage, Tensor, round_up
from vkdelegate.kernels.pointwise import copy_words


def guarded(nodes: Iterable[DispatchNode], target: Target) -> Iterator[DispatchNode]:
    """A launch with no binding to spare finds a copy of its guard behind one of its tensors."""
    copies: dict[Storage, Tensor] = {}  # the guard that lies behind each
    for node in nodes:
        guard, slots = node.step.scope.guard, node.pipeline.slots
        if guard is None:
            yield node
            continue
        if len(slots) < target.features.max_buffers:
            slot = 1 + max(each.slot for each in load_module(node.step.shader).buffers.values())
            node.bindings.append(Binding(guard.storage, 0, VECTOR_BYTES, False))
            slots, word = (*slots, slot), 0
        else:
            at = _shortest_reach(node.bindings)
            storage, start, _, writes = node.bindings[at]
            if storage not in copies:
                size = round_up(storage.byte_size, BINDING_ALIGNMENT) + VECTOR_BYTES
                storage.count = size * 8 // storage.dtype.bits
            if copies.get(storage) is not guard:
                copies[storage] = guard
                yield _copy_behind(guard, storage, target)
            node.bindings[at] = Binding(storage, start, storage.byte_size, writes)
            slot, word = slots[at], (storage.byte_size - VECTOR_BYTES - start) // 4
        spirv = with_guard(node.pipeline.spirv, slot, word)
        node.pipeline = node.pipeline._replace(spirv=spirv, slots=slots)
        yield node


def _shortest_reach(bindings: list[Binding]) -> int:
    """The binding that is nearest to the end of a storage that may grow."""
    reaches = [
        (each.storage.byte_size - each.start, at)
        for at, each in enumerate(bindings)
        if each.storage.place in (Place.ACTIVATION, Place.HOST)
    ]
    if not reaches:
        raise UnsupportedError("a launch in a branch needs more bindings than the device has")
    return min(reaches)[1]


def _copy_behind(guard: Tensor, storage: Storage, target: Target) -> DispatchNode:
    builder, last = Builder(target, layer="guard"), VECTOR_BYTES * 8 // storage.dtype.bits
    copy_words(builder, guard, Tensor(storage, storage.dtype, (), (), storage.count - last))
    (step,) = builder.work.steps
    return DispatchNode(step, target)
