"""The compiler's front door.

compiler = Compiler(target, named_data)                    # one for a file
executable = compiler.prepare(graph).compile([Input((1, 3, 224, 224))])
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vkdelegate.compiler.assembly import assemble
from vkdelegate.compiler.bounds import check_shapes
from vkdelegate.compiler.compute_graph import ComputeGraph
from vkdelegate.compiler.delivery import Lowered
from vkdelegate.compiler.folding import repays_pipelines
from vkdelegate.compiler.held import HeldTensors, tied_weights
from vkdelegate.compiler.lowering import Lowering
from vkdelegate.errors import InputError
from vkdelegate.format.executable import Executable
from vkdelegate.format.graph import Graph, Role, Value
from vkdelegate.format.target import Target
from vkdelegate.ir.builder import Prepacks, Work
from vkdelegate.ir.tensor import Place, Storage, Tensor


class Input(NamedTuple):
    """A tensor of the type that the graph declares."""

    shape: tuple[int, ...]
    on_device: bool = False


class Compiler:
    """Holds what all the graphs of one file share: weights, state, and packed weights.

    Without `named_data`, the weights' bytes are neither checked nor made use of.
    `shares_weights` says that several graphs may read them.
    """

    def __init__(
        self,
        target: Target,
        named_data: Mapping[str, memoryview] | None = None,
        shares_weights: bool = False,
    ) -> None:
        self.shares_weights = shares_weights
        self.target, self.held, self.prepacks = target, HeldTensors(named_data), Prepacks()
        self._packing: dict[Storage, dict[Storage, Executable]] = {}

    def __getstate__(self) -> dict[str, object]:
        """For a worker, which packs the weights again under the same names."""
        return vars(self) | {"prepacks": Prepacks(), "_packing": {}}

    def prepare(self, graph: Graph) -> GraphCompiler:
        return GraphCompiler(self, graph)

    def assemble(self, graph: ComputeGraph) -> Executable:
        executable = assemble(graph, self.held.data_keys)
        executable.prepacks = list(self._prepacks_for(graph).values())
        return executable

    def _prepacks_for(
        self, graph: ComputeGraph, making: Storage | None = None
    ) -> dict[Storage, Executable]:
        """What makes each packed weight that the graph reads, with sources before their readers."""
        found: dict[Storage, Executable] = {}
        for storage in graph.storages:
            if storage in self.prepacks.steps and storage is not making:
                found |= self._packing.get(storage) or self._pack(storage)
        return found

    def _pack(self, storage: Storage) -> dict[Storage, Executable]:
        result = Tensor(storage, storage.dtype, (storage.count,))
        graph = ComputeGraph(self.target, Work(steps=self.prepacks.steps[storage]), (), [result])
        own = {storage: assemble(graph, self.held.data_keys)}
        self._packing[storage] = self._prepacks_for(graph, making=storage) | own
        return self._packing[storage]


class GraphCompiler:
    """Compiles one graph for any input shapes. Inputs that are numbers are given as such."""

    def __init__(self, compiler: Compiler, graph: Graph) -> None:
        self._compiler, self._graph = compiler, graph
        resident = {
            index: compiler.held.tensor(value)
            for index, value in enumerate(graph.values)
            if value.role in (Role.CONSTANT, Role.STATE)
        }
        self._tied = tied_weights(graph, resident)
        self._lowering = Lowering(graph, resident, compiler.target)

    def compile(self, inputs: Sequence[Input | float], on_device: bool = False) -> Executable:
        """With `on_device`, the results stay there."""
        return self._compiler.assemble(self.compute_graph(inputs, on_device))

    def compute_graph(
        self, inputs: Sequence[Input | float], on_device: bool = False
    ) -> ComputeGraph:
        declared = [self._graph.values[index] for index in self._graph.inputs]
        if len(inputs) != len(declared):
            raise InputError(
                f"The model takes {len(declared)} inputs, but was given {len(inputs)}."
            )
        lowered = list(map(_placeholder, declared, inputs))
        shapes = [each.shape if isinstance(each, Tensor) else () for each in lowered]
        sizes = check_shapes(self._graph, shapes) if self._graph.checks_inputs else {}
        are_declared = self._graph.checks_inputs and all(isinstance(e, Input) for e in inputs)
        is_only_plan = are_declared and not (sizes or self._compiler.shares_weights)
        work = Work(self._compiler.prepacks, lambda each: is_only_plan and each not in self._tied)
        place = Place.CALLER if on_device else Place.HOST
        outputs, rest = self._lowering.lower(work, lowered, sizes, place)
        target = self._compiler.target
        folds = target.tuning.folds_sizes and are_declared and repays_pipelines(self._graph, sizes)
        return ComputeGraph(target, work, lowered, outputs, rest, folds)


def _placeholder(declared: Value, given: Input | float) -> Lowered:
    is_number = declared.role is Role.SCALAR
    if not isinstance(given, int | float if is_number else Input):
        kind = "a number" if is_number else "a tensor"
        found = "a tensor" if isinstance(given, Input) else type(given).__name__
        raise InputError(f"Input {declared.name!r} must be {kind}, not {found}.")
    if not isinstance(given, Input):
        return given
    place = Place.CALLER if given.on_device else Place.HOST
    return Tensor.allocate(declared.dtype, given.shape, place)
