"""What a method takes and returns, read from its program before ExecuTorch cuts that up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from vkdelegate.backend import constants
from vkdelegate.format import tree


class Result(NamedTuple):
    name: str
    node: str | None  # None for a constant
    example: Any


class Interface(NamedTuple):
    results: list[Result]  # without those that are None
    changes: dict[str, str]  # the node with the new contents of each input that is changed in place

    @classmethod
    def of(cls, program: ExportedProgram, label: Callable[[Node], str]) -> Interface:
        returned = list(
            zip(program.graph_signature.output_specs, constants.returned(program.graph))
        )
        inputs = {node.name: label(node) for node in program.graph.find_nodes(op="placeholder")}
        changes = {
            inputs.get(str(spec.target), str(spec.target)): label(node)
            for spec, node in returned
            if spec.kind is OutputKind.USER_INPUT_MUTATION
        }
        values = [value for spec, value in returned if spec.kind is OutputKind.USER_OUTPUT]
        paths = tree.parse(pytree.treespec_dumps(program.call_spec.out_spec)).paths()
        results = [
            Result(name, label(value), value.meta.get("val"))
            if isinstance(value, Node)
            else Result(name, None, value)
            for name, value in zip((tree.path_name(path, "output") for path in paths), values)
        ]
        return cls([each for each in results if each.example is not None], changes)
