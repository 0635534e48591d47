"""The sizes that a method's inputs may have."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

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
    examples: dict[str, Any]  # of every input, with SymInt for what varies

    @classmethod
    def of(cls, program: ExportedProgram, more: Iterable[guards.Guard] = ()) -> InputSizes:
        bounds = guards.true_bounds(program)
        table, varying = SymbolTable(bounds), set()
        graph = Graph(symbols=table.symbols)
        examples = guards.user_inputs(program)
        for name, given in examples.items():
            value = Value(name, DType.INT64, role=Role.SCALAR)
            if isinstance(given, torch.Tensor) and given.dim() <= MAX_RANK:
                value = Value(name, DType.FLOAT32, table.shape(given))  # only its shape is read
            if isinstance(given, SYMBOLIC) or any(isinstance(n, Extent) for n in value.shape):
                varying.add(name)
            graph.inputs.append(graph.add_value(value))
        conditions = guards.read_conditions(program, bounds, more)
        varying.update(*(each.inputs for each in conditions))
        return cls(bounds, conditions, varying, graph, examples)

    def checks(self) -> Graph:
        """A graph that takes the method's inputs, and only checks their sizes."""
        declared = self.declarations
        graph = Graph(list(declared.values), inputs=declared.inputs, symbols=declared.symbols)
        add_checks(graph, {graph.values[i].name: i for i in graph.inputs}, self.conditions)
        return graph

    def store(self, method: str, store: NamedDataStore) -> None:
        """Adds the graph that checks them to a file's named data."""
        if self.varying:
            blob = write_graph(self.checks())
            store.add_named_data(size_checks.key(method, blob), blob)
