"""Works out how much GPU memory a method needs, by compiling it."""

from __future__ import annotations

from collections.abc import Mapping

from vkdelegate.compiler.compiler import Compiler, Input
from vkdelegate.format import pte
from vkdelegate.format.executable import BufferKind
from vkdelegate.format.graph import Graph
from vkdelegate.format.target import Target

# An ordinary desktop GPU. Other devices pick other kernels, and so need a little more or less.
_TARGET = Target("desktop").with_features(
    max_invocations=1024,
    max_shared_bytes=32 * 1024,
    max_buffers=32,
    max_binding_bytes=1 << 31,
    max_allocation_bytes=1 << 31,
)
_PURPOSES = {
    BufferKind.WEIGHT: "weights",
    BufferKind.PACKED: "weights",
    BufferKind.STATE: "state",
    BufferKind.HOST: "inputs and outputs",
    BufferKind.RESULT: "inputs and outputs",
    BufferKind.FLAGS: "inputs and outputs",
    BufferKind.ARENA: "activations",
    BufferKind.CALLER: "activations",  # what one phase hands to the next
}


def footprint(method: pte.Method, graphs: Mapping[int, Graph]) -> dict[str, int]:
    """Bytes by purpose, at the largest shapes that the file plans for. Of phases, the first."""
    compiler, sizes, seen = Compiler(_TARGET), dict.fromkeys(_PURPOSES.values(), 0), set()
    for position, graph in graphs.items():
        arguments = method.instructions[position].args[: len(graph.inputs)]
        inputs = [_input(method.values[index]) for index in arguments]
        for buffer in compiler.prepare(graph).compile(inputs).buffers:
            if not (buffer.name and buffer.name in seen):
                sizes[_PURPOSES[buffer.kind]] += buffer.size
            seen.add(buffer.name)
    return {**sizes, "total": sum(sizes.values())}


def _input(given: pte.Value) -> Input | float:
    if isinstance(given, pte.Tensor):
        return Input(given.shape)
    return given if isinstance(given, int | float) else 1
