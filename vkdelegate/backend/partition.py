"""One partition, reduced to the calls and the tensors that its plain graph needs."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from vkdelegate.backend import calls, constants
from vkdelegate.backend.acceptance import check, stands_for_scalar
from vkdelegate.backend.calls import Call
from vkdelegate.backend.options import MethodFacts, Options
from vkdelegate.backend.placement import is_assertion, place_calls
from vkdelegate.backend.quantization import DEQUANTIZERS
from vkdelegate.backend.symbols import SymbolTable
from vkdelegate.errors import ExportError, UnsupportedError

_ARITHMETIC = ("aten.add.Tensor", "aten.sub.Tensor", "aten.mul.Tensor", "aten.div.Tensor")


class Partition:
    """`shared` names the buffers that any method changes: those are state, if only read here."""

    def __init__(self, program: ExportedProgram, options: Options, shared: Container[str]) -> None:
        self.program = program
        self.options = options
        self.facts = MethodFacts.of(program)
        self.symbols = SymbolTable(self.facts.sizes.bounds)
        self.held = constants.held_tensors(program)
        self.state = {
            node: str(spec.target)
            for node, spec in self.held.items()
            if spec.kind is InputKind.BUFFER and spec.target in shared
        }
        new_contents = constants.buffer_updates(program)
        self.updates = {
            n: new_contents[name] for n, name in self.state.items() if name in new_contents
        }
        self.inputs = [n for n in program.graph.find_nodes(op="placeholder") if n not in self.held]
        specs = program.graph_signature.output_specs
        self.outputs: list[Node] = [
            node
            for spec, node in zip(specs, constants.returned(program.graph))
            if spec.kind is not OutputKind.BUFFER_MUTATION
        ]
        fixed = {node: spec for node, spec in self.held.items() if node not in self.state}
        self.placement = place_calls(program.graph, fixed)
        for node, reason in self.placement.refused.items():
            raise ExportError(
                f"{calls.name_of(node)} at {calls.source_of(node) or node.name} cannot run on the "
                f"GPU: {reason}. Leave it out with VulkanPartitioner(block=[...])."
            )
        self.calls, stored = self._live_calls()
        self.tensors = {
            node: tensor.float() if stands_for_scalar(node) and node not in self.state else tensor
            for node, tensor in constants.evaluate(program, [*stored, *self.state])
        }

    def _live_calls(self) -> tuple[dict[Node, Call], list[Node]]:
        """The calls that the results need, in order, and the constants that those read."""
        needed = {*self.outputs, *self.updates.values(), *filter(is_assertion, self.placement.run)}
        live, stored = {}, []
        for node in reversed(self.program.graph.nodes):
            if node not in needed:
                continue
            if node in self.placement.run:
                live[node] = self._simplified(node, self.placement.run[node])
                needed.update(operand for _, operand in live[node].operands())
            elif calls.producer(node) in self.placement.run:
                needed.add(calls.producer(node))
            elif node in self.placement.origins:
                stored.append(node)
        return dict(reversed(live.items())), stored

    def _simplified(self, node: Node, call: Call) -> Call:
        """Undoes what ExecuTorch has added.

        It wraps numbers in tensors of the other operand's type, so that `half * 1e5` would be
        infinite, and sends every integer that is not a constant through int32.
        """
        if call.op == "aten._to_copy" and call.args["dtype"] is not None:
            wrapped = call.args["self"]
            if _wraps_number(wrapped) and wrapped in self.placement.run:
                return self.placement.run[wrapped].with_args(dtype=call.args["dtype"])
        if call.op == "aten.copy" and _is_alike(call.args["src"], node):
            # Otherwise this would count as one more reader of a buffer that it only replaces.
            return calls.bind(torch.ops.aten.clone.default, (call.args["src"],), {})
        if call.op in DEQUANTIZERS:  # symmetric schemes spell out their zeros
            zeros = "zero_points" if "zero_points" in call.args else "zero_point"
            spec = self.held.get(call.args[zeros]) if call.args[zeros] not in self.state else None
            if spec and not constants.contents(self.program, spec).any():
                return call.with_args(**{zeros: None})
        if call.op in _ARITHMETIC:
            number = self._number_behind(call.args["other"])
            if number is not None:
                direct = call.with_args(other=number)
                try:
                    check(node, direct, self.placement.origins)
                except UnsupportedError:
                    return call
                return direct
        return call

    def _number_behind(self, operand: Any) -> Any:
        if not isinstance(operand, Node):
            return None
        source = operand
        if calls.name_of(operand) == "aten._to_copy" and operand.meta["val"].is_floating_point():
            source = operand.all_input_nodes[0]
        spec = self.held.get(source)
        is_lifted = spec and str(spec.target).startswith(constants.LIFTED_SCALAR)
        if spec and is_lifted and source.meta["val"].dim() == 0:
            return constants.contents(self.program, spec).item()
        return source.args[0] if _wraps_number(source) else None


def _is_alike(left: Node, right: Node) -> bool:
    one, other = left.meta["val"], right.meta["val"]
    return one.dtype == other.dtype and statically_known_true(sym_eq(one.shape, other.shape))


def _wraps_number(node: Node) -> bool:
    """Whether this is the tensor that ExecuTorch makes of a size, or of what `.item()` gave."""
    if calls.name_of(node) != "aten.scalar_tensor" or not isinstance(node.args[0], Node):
        return False
    wrapped_as = {torch.SymInt: torch.int32, torch.SymFloat: torch.float32}
    return bool(node.meta["val"].dtype == wrapped_as.get(type(node.args[0].meta["val"])))
