"""Rewrites complex arithmetic, such as a rotary embedding's, on real and imaginary parts."""

from __future__ import annotations

from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from vkdelegate.backend import calls
from vkdelegate.backend.constants import held_tensors
from vkdelegate.backend.symbols import example

_aten = torch.ops.aten
_Parts = tuple[Node, Node]

_SINK, _SIZE, _ASSERTION = "aten.view_as_real", "aten.sym_size.int", "aten._assert_tensor_metadata"
_SOURCES = frozenset({"aten.view_as_complex", "aten.polar"})
_ARITHMETIC = frozenset({"aten.mul.Tensor", "aten.add.Tensor", "aten.sub.Tensor"})
_PART_BY_PART = frozenset(
    f"aten.{name}"
    for name in (
        *("alias", "clone", "view", "permute", "expand", "squeeze.dims", "unsqueeze", "neg"),
        *("select.int", "slice.Tensor", "index.Tensor", "index_select"),
    )
)
_PLACE = ("nn_module_stack", "stack_trace", "torch_fn")  # what a node says of where it came from


def split_complex(program: ExportedProgram) -> None:
    """Changes nothing unless every complex value can go."""
    graph, held = program.graph, held_tensors(program)
    nodes = [node for node in graph.nodes if any(map(_is_complex, (node, *node.all_input_nodes)))]
    if not nodes or not all(_can_split(node, node in held) for node in nodes):
        return
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    parts: dict[Node, _Parts] = {}
    for node in nodes:
        writer, name = _Writer(node, parts), calls.name_of(node)
        with graph.inserting_before(first_call if node in held else node):
            if node in held:
                _hold_as_real(program, node, str(held[node].target))
                parts[node] = writer.unbind(node)
            elif name in (_SINK, _SIZE):
                real = writer.stack() if name == _SINK else writer.on_part(0)
                node.replace_all_uses_with(real)
                program.graph_signature.replace_all_uses(node.name, real.name)
            elif name != _ASSERTION:
                parts[node] = writer.split()
    for node in reversed(nodes):
        if node not in held:
            graph.erase_node(node)
    program.graph_module.recompile()


def _is_complex(node: Any) -> bool:
    values = calls.results(node) if isinstance(node, Node) else ()
    return any(isinstance(value, torch.Tensor) and value.is_complex() for value in values)


def _can_split(node: Node, is_held: bool) -> bool:
    name, operands = calls.name_of(node), node.all_input_nodes
    if name in (_SINK, _SIZE, _ASSERTION):
        return True
    if getattr(node.meta.get("val"), "dtype", None) is not torch.complex64:
        return False
    if name in ("aten.cat", "aten._to_copy"):
        return all(map(_is_complex, operands))
    if name == "aten.complex":
        return len({str(part.meta["val"].shape) for part in operands}) == 1
    if name in _ARITHMETIC:
        left, right = node.args
        scales = name == "aten.mul.Tensor" and not isinstance(right, complex)
        return not node.kwargs and (scales or (_is_complex(left) and _is_complex(right)))
    return is_held or name in _SOURCES | _PART_BY_PART


def _hold_as_real(program: ExportedProgram, node: Node, name: str) -> None:
    program._constants = dict(program.constants)  # the user's program has the same dict
    holder: Any = program.state_dict if name in program.state_dict else program.constants
    tensor = torch.view_as_real(holder[name].detach().resolve_conj())
    is_parameter = isinstance(holder[name], torch.nn.Parameter)
    holder[name] = torch.nn.Parameter(tensor) if is_parameter else tensor
    node.meta["val"] = node.meta["val"].fake_mode.from_tensor(holder[name], static_shapes=True)


class _Writer:
    """Adds the real calls that stand for one complex call."""

    def __init__(self, node: Node, parts: dict[Node, _Parts]) -> None:
        self._node, self._parts = node, parts

    def unbind(self, pairs: Node) -> _Parts:
        real, imaginary = (self._call(_aten.select.int, pairs, -1, index) for index in (0, 1))
        return real, imaginary

    def stack(self) -> Node:
        """The pairs, laid out as the original ones: a later `view` may depend on that."""
        strides = [example(stride) for stride in self._node.meta["val"].stride()]
        order = [*sorted(range(len(strides) - 1), key=lambda dim: -strides[dim]), len(strides) - 1]
        (operand,) = self._node.all_input_nodes
        columns = [self._call(_aten.unsqueeze.default, part, -1) for part in self._parts[operand]]
        pairs = self._call(_aten.cat.default, columns, -1)
        dense = self._contiguous(self._call(_aten.permute.default, pairs, order))
        return self._call(_aten.permute.default, dense, [*map(order.index, range(len(order)))])

    def split(self) -> _Parts:
        call: Any = calls.name_of(self._node), *self._node.args
        match call:
            case "aten.view_as_complex", pairs:
                return self.unbind(pairs)
            case "aten.complex", real, imaginary:
                return real, imaginary
            case "aten._to_copy", operand:
                return self._parts[operand]
            case "aten.polar", radius, angle:
                cos, sin = (self._call(f.default, angle) for f in (_aten.cos, _aten.sin))
                return self._times(radius, cos), self._times(radius, sin)
            case "aten.mul.Tensor", left, right if left in self._parts and right in self._parts:
                (a, b), (c, d) = self._parts[left], self._parts[right]
                return (
                    self._call(_aten.sub.Tensor, self._times(a, c), self._times(b, d)),
                    self._call(_aten.add.Tensor, self._times(a, d), self._times(b, c)),
                )
        return self.on_part(0), self.on_part(1)

    def on_part(self, index: int) -> Node:
        def part(operand: Node) -> Node:
            if operand not in self._parts:
                return operand
            chosen = self._parts[operand][index]
            return self._contiguous(chosen) if self._node.target is _aten.view.default else chosen

        return self._call(self._node.target, *map_arg(self._node.args, part), **self._node.kwargs)

    def _contiguous(self, operand: Node) -> Node:
        return self._call(_aten.clone.default, operand, memory_format=torch.contiguous_format)

    def _times(self, left: Node, right: Node) -> Node:
        return self._call(_aten.mul.Tensor, left, right)

    def _call(self, target: Any, *arguments: Any, **keywords: Any) -> Node:
        new = self._node.graph.call_function(target, arguments, keywords)
        new.meta = {key: self._node.meta[key] for key in _PLACE if key in self._node.meta}
        values = map_arg(arguments, lambda operand: operand.meta["val"])
        mode: Any = detect_fake_mode(values)
        with mode:
            new.meta["val"] = target(*values, **keywords)
        return new
