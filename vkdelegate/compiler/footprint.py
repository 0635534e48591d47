"""Works out how much GPU memory a method needs, by planning it without a device."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from math import prod

from vkdelegate.compiler.checks import BoundedBuilder
from vkdelegate.compiler.compute_graph import ComputeGraph
from vkdelegate.compiler.lowering import Lowered, Lowering
from vkdelegate.format import pte
from vkdelegate.format.graph import Graph, Role, Value
from vkdelegate.ir.builder import Prepacks
from vkdelegate.ir.features import Features
from vkdelegate.ir.tensor import Place, Storage, Tensor

# An ordinary desktop GPU. Other devices pick other kernels, and so need a little more or less.
_FEATURES = Features(
    max_invocations=1024,
    max_shared_bytes=32 * 1024,
    max_buffers=32,
    max_binding_bytes=1 << 31,
    max_allocation_bytes=1 << 31,
)
_PLACES = {"weights": Place.WEIGHT, "state": Place.STATE, "inputs and outputs": Place.HOST}


def footprint(method: pte.Method, graphs: Mapping[int, Graph]) -> dict[str, int]:
    """Bytes by purpose, at the largest shapes that the file plans for."""
    held: dict[Hashable, Storage] = {}
    prepacks = Prepacks()
    bound: set[Storage] = set()
    activations = 0
    for position, graph in graphs.items():
        resident = {
            index: _held(value, held)
            for index, value in enumerate(graph.values)
            if value.role in (Role.CONSTANT, Role.STATE)
        }
        inputs = [
            _input(graph.values[index], method.values[argument])
            for index, argument in zip(graph.inputs, method.instructions[position].args)
        ]
        builder = BoundedBuilder(_FEATURES, prepacks)
        Lowering(graph, resident, _FEATURES).lower(builder, inputs, {}, Place.HOST)
        planned = ComputeGraph(_FEATURES, builder.steps)
        bound.update(planned.storages)
        activations += sum(planned.memory.arenas)
    sizes = {
        purpose: sum(storage.byte_size for storage in bound if storage.place is place)
        for purpose, place in _PLACES.items()
    }
    sizes["activations"] = activations
    return {**sizes, "total": sum(sizes.values())}


def _held(value: Value, held: dict[Hashable, Storage]) -> Tensor:
    shape = tuple(size for size in value.shape if isinstance(size, int))
    stored = value.dtype if value.stored is None else value.stored
    place = Place.STATE if value.role is Role.STATE else Place.WEIGHT
    identity = (value.name if place is Place.STATE else value.data_key, stored, prod(shape))
    storage = held.setdefault(identity, Storage(stored, prod(shape), place))
    return Tensor(storage, value.dtype, shape)


def _input(declared: Value, given: pte.Value) -> Lowered:
    if isinstance(given, pte.Tensor):
        storage = Storage(declared.dtype, prod(given.shape), Place.HOST)
        return Tensor(storage, declared.dtype, given.shape)
    return given if isinstance(given, int | float) else 1
