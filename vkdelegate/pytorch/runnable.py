"""Refuses a lowered model that could not run, or could not keep its state as PyTorch does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from itertools import combinations
from typing import Any

import numpy as np
import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from torch.export import ExportedProgram
from torch.fx import Node

from vkdelegate.backend import calls, constants
from vkdelegate.backend.placement import only_asserted
from vkdelegate.errors import ExportError, UnsupportedError
from vkdelegate.partitioner.report import PartitionReport
from vkdelegate.partitioner.selection import decomposed_from
from vkdelegate.runtime.conversion import unwrap

CALL_EVAL = "The model is in train mode: call eval() on it before you export it."

_ONLY_IN_TRAINING = ("dropout", "_batch_norm_legit_functional", "rrelu_with_noise")


def cpu_calls(program: ExportedProgram) -> Iterator[Node]:
    """The operator calls outside the delegates, also those inside control flow."""
    for module in _graphs(program.graph_module):
        dropped = only_asserted(module.graph)
        for node in module.graph.nodes:
            if calls.overload(node) is not None and node not in dropped:
                yield node


def _graphs(module: torch.fx.GraphModule) -> Iterator[torch.fx.GraphModule]:
    yield module
    for child in module.children():
        if isinstance(child, torch.fx.GraphModule):
            yield from _graphs(child)


def is_for_training(node: Node) -> bool:
    return any(word in name for name in decomposed_from(node) for word in _ONLY_IN_TRAINING)


def drops_out(program: ExportedProgram) -> bool:
    """Whether one of torch's dropout layers was traced in train mode."""
    return any(
        any(".modules.dropout." in kind for _, kind in calls.modules_of(node))
        and "dropout" in calls.name_of(node)
        and all(node.args[1:3])  # its probability, and whether it trains
        for node in program.graph.nodes
    )


def check_kernels(
    program: ExportedProgram, report: PartitionReport, is_selected: Callable[[Node], bool]
) -> None:
    """A custom operator, or one that is not selected, may have a kernel in the user's own app."""
    nodes = [node for node in cpu_calls(program) if isinstance(node.target, EdgeOpOverload)]
    kernels = _cpu_kernels() if nodes else None
    for node in nodes:
        kernel, is_custom = _kernel_name(node), calls.overload(node).namespace != "aten"
        if kernel is None and is_custom:
            remedy = "Define an out variant of it, which ExecuTorch needs to call a kernel."
        elif kernel is None or (
            not is_custom and is_selected(node) and _lacks(kernels, kernel, node)
        ):
            remedy = "Write it with other operators."
            remedy += " If your app has a kernel for it, name it in `block`." if kernel else ""
        else:
            continue
        op = calls.name_of(node)
        why = next((f" ({each.reason})" for each in report.refused if each.op == op), "")
        layer, source = calls.layer_of(node), calls.source_of(node)
        place = (f" in layer {layer!r}" if layer else "") + (f" at {source}" if source else "")
        cause = f"{op}{place} can run neither on the GPU{why} nor with ExecuTorch's CPU kernels."
        raise ExportError(f"{CALL_EVAL} {cause}" if is_for_training(node) else f"{cause} {remedy}")


def _kernel_name(node: Node) -> str | None:
    target: Any = node.target
    try:
        schema = target.to_out_variant()._schema
    except RuntimeError:
        return None
    return f"{schema.name}.{schema.overload_name}"


def _cpu_kernels() -> Collection[str] | None:
    """None where ExecuTorch's runtime does not load, as under a torch that it was not built for."""
    from vkdelegate.bridge.build import import_runtime

    try:
        import_runtime()
    except UnsupportedError:
        return None
    from executorch.runtime import Runtime

    return set(Runtime.get().operator_registry.operator_names)


def _lacks(kernels: Collection[str] | None, kernel: str, node: Node) -> bool:
    if calls.name_of(node) == "aten._fft_r2c" and not node.args[3]:
        return True  # its kernel only gives one side of the spectrum
    return kernels is not None and kernel not in kernels


def check_shared_memory(programs: Iterable[ExportedProgram], changed: Container[str]) -> None:
    """A file keeps buffers by name, so a change to one would not show in another."""
    by_storage: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for program in programs:
        for node, spec in constants.held_tensors(program).items():
            tensor = program.state_dict.get(str(spec.target), program.constants.get(spec.target))
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
            if node.users and is_plain and tensor.layout is torch.strided and tensor.is_cpu:
                by_storage[tensor.untyped_storage().data_ptr()][str(spec.target)] = tensor
    for tensors in by_storage.values():
        for one, other in combinations(tensors, 2):
            if (one in changed or other in changed) and np.shares_memory(
                unwrap(tensors[one], one)[0], unwrap(tensors[other], other)[0]
            ):
                raise ExportError(
                    f"{one!r} and {other!r} share memory that the model changes, but a file would "
                    "keep them apart. Use one buffer, under one name in every method."
                )
