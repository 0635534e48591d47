"""Finds gated units, as in `silu(gate(x)) * up(x)`, so that one product can finish them."""

from __future__ import annotations

from dataclasses import replace

from vkdelegate.compiler.rewrites.linears import as_layer
from vkdelegate.compiler.rewrites.matching import Matcher
from vkdelegate.format.graph import Node, Ref
from vkdelegate.format.target import Features
from vkdelegate.ir.step import MAX_BINDINGS

_ACTIVATIONS = frozenset(f"aten.{name}" for name in ("silu", "gelu", "relu", "sigmoid", "tanh"))


def pair_gates(features: Features, matcher: Matcher, node: Node) -> list[Node] | None:
    if features.max_buffers < MAX_BINDINGS:  # the product could not bind all that the gate reads
        return None
    match node.op, node.args:
        case "fused.linears", (_, (_, _), _) if _is_gate(matcher, node.outputs):
            return [replace(node, op="fused.gate_linears")]
        case "aten.linear", (x, weight, bias) if layer := as_layer(matcher, node):
            split = _only_reader(matcher, node.outputs[0])
            is_plain = not layer.dequantizer and layer.weight_bytes <= features.max_binding_bytes
            if is_plain and split and _halves_columns(matcher, split):
                paired = replace(node, op="fused.gate_linears", args=(x, (weight,), (bias,)))
                return [node, replace(paired, outputs=split.outputs)]
    return None


def _halves_columns(matcher: Matcher, node: Node) -> bool:
    match node.op.removesuffix("_copy"), node.args:
        case "aten.split_with_sizes", (_, (int() as first, second), -1) if first == second:
            return _is_gate(matcher, node.outputs)
    return False


def _is_gate(matcher: Matcher, pair: tuple[int, ...]) -> bool:
    """Whether two values only serve to multiply one by an activation of the other."""
    readers = [_only_reader(matcher, each) for each in pair]
    return any(
        activation
        and product
        and activation.op in _ACTIVATIONS
        and product.op == "aten.mul.Tensor"
        and product is _only_reader(matcher, activation.outputs[0])
        for activation, product in (readers, readers[::-1])
    )


def _only_reader(matcher: Matcher, value: int) -> Node | None:
    readers = matcher.readers(Ref(value))
    return readers[0] if len(readers) == 1 and value not in matcher.rewritten.outputs else None
