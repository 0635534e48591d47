"""The sizes that a method's inputs may have."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from torch.export import ExportedProgram

from vkdelegate.backend import guards
from vkdelegate.backend.conditions import Condition, add_checks
from vkdelegate.backend.symbols import SYMBOLIC, Bounds, SymbolTable
from vkdelegate.format import size_checks
from vkdelegate.format.blob import write_graph
from vkdelegate.format.blob_checks import MAX_RANK
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Extent, Graph, Role, Value


@dataclass(frozen=True)
class InputSizes:
    bounds: Bounds
    conditions: list[Condition]
    varying: set[str]  # the inputs that have a dynamic size, or are one
    declarations: Graph  # of every input, with no nodes

    @classmethod
    def of(cls, program: ExportedProgram, more: Iterable[guards.Guard] = ()) -> InputSizes:
        bounds = guards.true_bounds(program)
        table, varying = SymbolTable(bounds), set()
        graph = Graph(symbols=table.symbols)
        for name, given in guards.user_inputs(program).items():
            value = Value(name, DType.INT64, role=Role.SCALAR)
            if isinstance(given, torch.Tensor) and given.dim() <= MAX_RANK:
                value = Value(name, DType.FLOAT32, table.shape(given))  # only its shape is read
            if isinstance(given, SYMBOLIC) or any(isinstance(n, Extent) for n in value.shape):
                varying.add(name)
            graph.inputs.append(graph.add_value(value))
        conditions = guards.read_conditions(program, bounds, more)
        return cls(bounds, conditions, varying.union(*(c.inputs for c in conditions)), graph)

    def store(self, method: str, store: NamedDataStore) -> None:
        """Adds the graph that checks them to a file's named data."""
        if not self.varying:
            return
        declared = self.declarations
        graph = Graph(list(declared.values), inputs=declared.inputs, symbols=declared.symbols)
        add_checks(graph, {graph.values[i].name: i for i in graph.inputs}, self.conditions)
        blob = write_graph(graph)
        store.add_named_data(size_checks.key(method, blob), blob)
