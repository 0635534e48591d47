"""Makes tensors of the Python numbers that ExecuTorch would round to float32, or cannot hold."""

from __future__ import annotations

from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from vkdelegate.backend import calls

_aten = torch.ops.aten
_PLACE = ("nn_module_stack", "stack_trace", "torch_fn", "from_node")  # where a node came from
_FILLS = {"aten.full": 1, "aten.full_like": 1, "aten.scalar_tensor": 0}  # the value's position
_TENSOR_FORMS = {
    **{
        f"aten.{name}.Scalar": getattr(_aten, name).Tensor
        for name in ("add", "sub", "mul", "div", "eq", "ne", "masked_fill")
    },
    **dict.fromkeys(("aten.pow.Scalar", "aten.pow.Tensor_Scalar"), _aten.pow.Tensor_Tensor),
}


def lift_exact_numbers(program: ExportedProgram) -> None:
    """Those are complex numbers, and floats beside float64."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            nodes = list(filter(_has_such_number, module.graph.nodes))
            for node in nodes:
                with module.graph.inserting_before(node):
                    _lift(node)
            if nodes:
                module.recompile()


def _has_such_number(node: Node) -> bool:
    kinds = set(map(type, node.args)) if calls.overload(node) else set()
    return complex in kinds or (float in kinds and calls.has_doubles(node))


def _lift(node: Node) -> None:
    name = calls.name_of(node)
    if complex in map(type, node.args):
        if name in _FILLS:
            _fill(node, node.args[_FILLS[name]])
            return
        node.target = _TENSOR_FORMS.get(name, node.target)
    for position, parameter in zip(range(len(node.args)), calls.overload(node)._schema.arguments):
        number = node.args[position]
        if isinstance(number, float | complex) and isinstance(parameter.type, torch.TensorType):
            tensors = [x for each in (node, *node.all_input_nodes) for x in calls.results(each)]
            first = next(x for x in tensors if torch.is_tensor(x) and x.dtype is not torch.bool)
            node.update_arg(position, _scalar(node, number, torch.result_type(first, number)))


def _fill(node: Node, number: Any) -> None:
    """The call fills its tensor with ones, and a product makes the number of them."""
    value = node.meta["val"]
    arguments = [1 if isinstance(each, complex) else each for each in node.args]
    ones = _call(node, node.target, *arguments, **{**node.kwargs, "dtype": value.dtype})
    node.args = _scalar(node, number, value.dtype), ones
    node.target, node.kwargs = _aten.mul.Tensor, {}


def _scalar(origin: Node, number: float | complex, dtype: torch.dtype) -> Node:
    if not isinstance(number, complex):
        return _call(origin, _aten.full.default, [], number, dtype=dtype.to_real())
    parts = (_scalar(origin, part, dtype) for part in (number.real, number.imag))
    return _call(origin, _aten.complex.default, *parts)


def _call(origin: Node, target: Any, *arguments: Any, **keywords: Any) -> Node:
    node = origin.graph.call_function(target, arguments, keywords)
    node.meta = {key: origin.meta[key] for key in _PLACE if key in origin.meta}
    mode: Any = detect_fake_mode(origin.meta["val"])
    with mode:
        node.meta["val"] = target(*map_arg(arguments, lambda each: each.meta["val"]), **keywords)
    return node
