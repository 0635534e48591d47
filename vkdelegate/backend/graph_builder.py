"""Builds the plain graph of a partition, and stores its tensors."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from torch import fx

from vkdelegate.backend import calls, quantization
from vkdelegate.backend.acceptance import is_dynamic_scale
from vkdelegate.backend.calls import Call
from vkdelegate.backend.conditions import add_checks
from vkdelegate.backend.partition import Partition
from vkdelegate.backend.symbols import type_of
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Graph, Node, Ref, Role, Value

_DATA_ALIGNMENT = 64
_MAX_LABEL_LENGTH = 400
_IDENTITIES = ("aten.clone", "aten.alias_copy", "aten.detach_copy")  # no value is ever changed
_SCALAR_TYPES = {bool: DType.BOOL, int: DType.INT64, float: DType.FLOAT32}


class GraphBuilder:
    """`halves` holds the calls and tensors that may be float16. `names` renames state."""

    def __init__(
        self, partition: Partition, halves: Container[fx.Node], names: Mapping[str, str]
    ) -> None:
        self.store = NamedDataStore()
        self.has_quantized = False
        self._partition = partition
        self._halves = halves
        self._state_names = names
        self._graph = Graph(symbols=partition.symbols.symbols)
        self._readers = quantization.Readers(partition.calls)
        self._indices: dict[fx.Node, int] = {}
        self._unclaimed: set[int] = set()  # results of nodes that are not yet outputs or updates

    def build(self) -> Graph:
        partition, graph = self._partition, self._graph
        for node in partition.inputs:
            self._add_input(node)
        inputs = {graph.values[index].name: index for index in graph.inputs}
        conditions = partition.facts.sizes.conditions
        add_checks(graph, inputs, [each for each in conditions if each.inputs <= inputs.keys()])
        for node, tensor in partition.tensors.items():
            self._add_tensor(node, tensor)
        for node, call in partition.calls.items():
            self._add_call(node, call)
        graph.updates = [
            (self._indices[s], self._claim(new)) for s, new in partition.updates.items()
        ]
        graph.outputs = [self._claim(node) for node in partition.outputs]
        return graph

    def _add_input(self, node: fx.Node) -> None:
        name = self._partition.facts.name_in_method(node)
        index = self._indices[node] = self._graph.add_value(_value(name, node.meta["val"]))
        self._graph.inputs.append(index)
        self._declare_shape(index, node)

    def _add_tensor(self, node: fx.Node, tensor: torch.Tensor) -> None:
        partition = self._partition
        is_state = node in partition.state
        name = str(partition.held[node].target) if node in partition.held else node.name
        stored = DType.FLOAT16 if node in self._halves else None
        if is_state:
            name = self._state_names.get(name, name)
        elif self._add_quantized(node, name, tensor):
            return
        elif self._readers.only_dequantize(node) and quantization.fits_int4(tensor):
            stored = DType.INT4
        role = Role.STATE if is_state else Role.CONSTANT
        self._indices[node] = self._store(name, tensor, stored, role)

    def _add_quantized(self, node: fx.Node, name: str, weight: torch.Tensor) -> bool:
        """False unless this is a weight that `quantize=` applies to."""
        options = self._partition.options
        if options.quantize is None or weight.dim() != 2 or node in self._partition.outputs:
            return False
        by_rows = self._readers.by_rows(node, options.keeps_fp32)
        if by_rows is None:
            return False
        packing = self._readers.packing(node, quantization.SCHEMES[options.quantize])
        matrix = quantization.quantize(weight if by_rows else weight.T, packing)
        if matrix is None:
            return False
        codes = Ref(self._store(name, *matrix.codes))
        scales = Ref(self._store(f"{name}.scales", *matrix.scales))
        arguments, half = matrix.arguments(codes, scales), node in self._halves
        (index,) = self._append(matrix.op, arguments, [weight], node, half=half)
        if not by_rows:
            transposition = (Ref(index), (1, 0))
            (index,) = self._append("aten.permute_copy", transposition, [weight], node, half=half)
        self._indices[node], self.has_quantized = index, True
        return True

    def _store(
        self, name: str, tensor: torch.Tensor, stored: DType | None, role: Role = Role.CONSTANT
    ) -> int:
        value = Value(name, calls.dtype_of(tensor.dtype), tuple(tensor.shape), role, stored=stored)
        raw = raw_bytes(quantization.narrowed(tensor, stored))
        if role is Role.CONSTANT or raw.any():
            data = raw.numpy().tobytes()
            value = replace(value, data_key=hashlib.sha256(data).hexdigest()[:32])
            external = self._partition.options.external_weights
            self.store.add_named_data(value.data_key, data, _DATA_ALIGNMENT, external)
        return self._graph.add_value(value)

    def _add_call(self, node: fx.Node, call: Call) -> None:
        if call.op in _IDENTITIES:
            self._indices[node] = self._indices[call.args["self"]]
            return
        examples = calls.results(node)
        if is_dynamic_scale(node):
            examples[0] = examples[0].float()
        arguments = call.arguments(lambda operand: Ref(self._indices[operand]))
        outputs = self._append(call.op, arguments, examples, node, half=node in self._halves)
        if not isinstance(node.meta.get("val"), list | tuple):
            self._indices.update(zip([node], outputs))
        for user in filter(calls.is_getitem, node.users):
            position: Any = user.args[1]
            self._indices[user] = outputs[position]

    def _append(
        self, op: str, args: tuple[Argument, ...], examples: list[Any], node: fx.Node, *, half: bool
    ) -> tuple[int, ...]:
        suffixes = [""] if len(examples) == 1 else [f".{n}" for n in range(len(examples))]
        outputs = tuple(
            self._graph.add_value(_value(node.name + suffix, each))
            for suffix, each in zip(suffixes, examples)
        )
        layer = calls.layer_of(node)[-_MAX_LABEL_LENGTH:]
        fast = half and self._partition.options.precision == "fast"
        self._graph.nodes.append(Node(op, args, outputs, layer, calls.source_of(node), half, fast))
        self._unclaimed.update(outputs)
        return outputs

    def _claim(self, node: fx.Node) -> int:
        """The value for an output or an update. Each tensor is a node's result, and its own."""
        index = self._indices[node]
        if index not in self._unclaimed and self._graph.values[index].role is not Role.SCALAR:
            (index,) = self._append(
                "aten.clone", (Ref(index), None), calls.results(node), node, half=False
            )
        self._unclaimed.discard(index)
        self._declare_shape(index, node)
        return index

    def _declare_shape(self, index: int, node: fx.Node) -> None:
        if isinstance(node.meta["val"], torch.Tensor):
            shape = self._partition.symbols.shape(node.meta["val"])
            self._graph.values[index] = replace(self._graph.values[index], shape=shape)


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's elements in row-major order, as uint8."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    # A tensor of at most one element counts as contiguous whatever its stride is.
    raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    return raw.clamp(max=1) if tensor.dtype is torch.bool else raw  # any byte but 0 is true


def _value(name: str, result: Any) -> Value:
    if result is None or isinstance(result, torch.Tensor):
        # A result that nothing uses may be absent, or of a type that the GPU lacks.
        return Value(name, calls.DTYPES.get(getattr(result, "dtype", torch.float32), DType.FLOAT32))
    return Value(name, _SCALAR_TYPES[type_of(result)], role=Role.SCALAR)
