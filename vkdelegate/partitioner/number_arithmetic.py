"""Keeps arithmetic between a 16-bit tensor and a number as PyTorch means it."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from vkdelegate.backend import calls
from vkdelegate.backend.symbols import depends_on_data

_ARITHMETIC = ("aten.add.Tensor", "aten.sub.Tensor", "aten.mul.Tensor", "aten.div.Tensor")
_CAST = torch.ops.aten._to_copy.default


def widen_number_arithmetic(program: ExportedProgram) -> None:
    """Writes out that the sum or product is taken in float32, and only then rounded.

    ExecuTorch makes a tensor of the number. It then rounds that to the other operand's type, or,
    if that operand has rank 0, makes the result float32. The backend undoes the rounding where it
    sees the number, but what `.item()` gave may come from the CPU.
    """
    graph = program.graph
    for node in [node for node in graph.nodes if _is_at_risk(node)]:
        with graph.inserting_before(node):
            operands = [
                _call(node, _CAST, (each,), {"dtype": torch.float32}) if _is_tensor(each) else each
                for each in node.args
            ]
            wide = _call(node, node.target, tuple(operands), dict(node.kwargs))
        node.target, node.args, node.kwargs = _CAST, (wide,), {"dtype": node.meta["val"].dtype}
    program.graph_module.recompile()


def _is_at_risk(node: Node) -> bool:
    if calls.name_of(node) not in _ARITHMETIC:
        return False
    result = node.meta["val"]
    numbers = [_example(each) for each in node.args[:2] if not _is_tensor(each)]
    return result.dtype in (torch.float16, torch.bfloat16) and any(
        result.dim() == 0 or depends_on_data(number) for number in numbers
    )


def _call(origin: Node, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    node = origin.graph.call_function(target, args, kwargs)
    example_args, example_kwargs = map_arg((args, kwargs), _example)
    with origin.meta["val"].fake_mode:
        node.meta = {**origin.meta, "val": target(*example_args, **example_kwargs)}
    node.meta.pop("tensor_meta", None)
    return node


def _example(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, Node) else argument


def _is_tensor(argument: Any) -> bool:
    return isinstance(_example(argument), torch.Tensor)
