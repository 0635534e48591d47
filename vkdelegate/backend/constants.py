"""What a program holds, and which of its calls can be worked out at export."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Graph, Node, map_arg

from vkdelegate.backend import calls
from vkdelegate.errors import ExportError

LIFTED_SCALAR = "_lifted_tensor_constant"  # how the names of buffers made from numbers begin
TOKEN_BUFFER = "_vkdelegate_token"  # see `add_token` in partitioner/preparation.py

_TABLE_BYTES = 256 * 1024  # the largest mask or table that is worth storing over computing
_SMALL_BUFFER_BYTES = 8 * 1024  # a larger buffer counts as a weight
_HELD_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def held_tensors(program: ExportedProgram) -> dict[Node, InputSpec]:
    """The placeholders of parameters, buffers and tensor constants."""
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    return {n: specs[n.name] for n in placeholders if specs[n.name].kind in _HELD_KINDS}


def buffer_updates(program: ExportedProgram) -> dict[str, Node]:
    """The new contents of each buffer that the program changes, by the buffer's name."""
    return {
        str(spec.target): node
        for spec, node in zip(program.graph_signature.output_specs, returned(program.graph))
        if spec.kind is OutputKind.BUFFER_MUTATION
    }


def returned(graph: Graph) -> list[Any]:
    outputs: Any = graph.output_node().args[0]
    return list(outputs)


def contents(program: ExportedProgram, spec: InputSpec) -> torch.Tensor:
    holder: Any = program.state_dict if spec.target in program.state_dict else program.constants
    tensor: torch.Tensor = holder[spec.target]
    if tensor.is_meta:
        raise ExportError(f"{spec.target} is on the meta device. Load the model's weights first.")
    return tensor.detach().cpu()


@dataclass(frozen=True)
class Origin:
    """What a constant value was made from."""

    size: int = 0  # bytes of the held tensors behind it
    weights: bool = False
    unpacked: bool = False  # quantized weights were widened on the way


def trace_origins(
    graph: Graph, constants: Mapping[Node, InputSpec], excluded: Container[Node]
) -> dict[Node, Origin]:
    """The origin of every value that is the same in all calls."""
    origins = {}
    for node in graph.nodes:
        if node in constants:
            size = _byte_size(node)
            is_parameter = constants[node].kind is InputKind.PARAMETER
            origins[node] = Origin(size, is_parameter or size > _SMALL_BUFFER_BYTES)
        elif (
            node not in excluded
            and all(operand in origins for operand in node.all_input_nodes)
            and _is_repeatable(node)
        ):
            sources = [origins[operand] for operand in node.all_input_nodes]
            sizes = [source.size for source in sources]
            origins[node] = Origin(
                sum(sizes) if calls.name_of(node) == "aten.cat" else max(sizes, default=0),
                any(source.weights for source in sources),
                any(source.unpacked for source in sources) or _unpacks(node),
            )
    return origins


def worth_storing(node: Node, origin: Origin) -> bool:
    if origin.unpacked or calls.is_view(node):
        return False
    return _byte_size(node) <= max(origin.size, 0 if origin.weights else _TABLE_BYTES)


def evaluate(
    program: ExportedProgram, wanted: Iterable[Node]
) -> Iterator[tuple[Node, torch.Tensor]]:
    """The tensor of each wanted constant value. Intermediates live no longer than they must."""
    held = held_tensors(program)
    wanted = set(wanted)
    needed = set(wanted)
    last_use: dict[Node, Node] = {}
    for node in reversed(program.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
            for operand in node.all_input_nodes:
                last_use.setdefault(operand, node)
    values: dict[Node, Any] = {}
    for node in program.graph.nodes:
        if node not in needed:
            continue
        value = contents(program, held[node]) if node in held else _run(node, values)
        if node in last_use:
            values[node] = value
        for operand in node.all_input_nodes:
            if last_use[operand] is node:
                del values[operand]
        if node in wanted:
            yield node, value


def _run(node: Node, values: dict[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    function: Any = calls.overload(node) or node.target
    try:
        result = function(*args, **{k: v for k, v in kwargs.items() if k != "dim_order"})
    except (IndexError, RuntimeError) as error:
        place = calls.source_of(node) or node.name
        raise ExportError(
            f"{calls.name_of(node)} at {place} fails on its constants: {error}"
        ) from error
    # Whatever was in that memory must not end up in the file.
    return result.zero_() if "empty" in calls.name_of(node) else result


def _is_repeatable(node: Node) -> bool:
    target = calls.overload(node)
    if not calls.is_getitem(node) and (
        target is None
        or target.namespace not in ("aten", "quantized_decomposed", "torchao")
        or target._schema.is_mutable
        or torch.Tag.nondeterministic_seeded in target.tags
    ):
        return False
    results = calls.results(node)
    return bool(results) and all(
        isinstance(result, torch.Tensor) and all(isinstance(size, int) for size in result.shape)
        for result in results
    )


def _unpacks(node: Node) -> bool:
    """Whether it widens codes. A few sums of them, which take less room, do not count."""
    operands = [value for operand in node.all_input_nodes for value in calls.results(operand)]
    codes = max((v.numel() for v in operands if v.dtype in (torch.int8, torch.uint8)), default=0)
    widens = any(result.element_size() > 1 for result in calls.results(node))
    return widens and 1 < codes < _byte_size(node)


def _byte_size(node: Node) -> int:
    return sum(result.numel() * result.element_size() for result in calls.results(node))
