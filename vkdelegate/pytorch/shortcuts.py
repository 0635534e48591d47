"""What compat.py patches in, so that tracing and lowering reach the same program sooner."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter
from torch.torch_version import TorchVersion

from vkdelegate.backend.symbols import SYMBOLIC, depends_on_data

_Function = Callable[..., Any]


def _with_one_reading(populate: _Function) -> _Function:
    """A signature builds its maps anew each time, and torch reads them for every parameter."""

    def populate_quickly(notes: Any, module: Any, signature: Any) -> Any:
        maps = SimpleNamespace(
            inputs_to_parameters=signature.inputs_to_parameters,
            inputs_to_buffers=signature.inputs_to_buffers,
        )
        return populate(notes, module, maps)

    return populate_quickly


def _at_the_owner(assign: _Function) -> _Function:
    """At each step of a weight's path, torch tries a regular expression on every sibling."""

    def assign_quickly(value: Any, owner: Any, target: str, *options: Any, **named: Any) -> Any:
        *path, name = target.split(".")
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, torch.nn.Module())
            owner = getattr(owner, step)
        return assign(value, owner, name, *options, **named)

    return assign_quickly


def _sharing_history(initialize: _Function) -> _Function:
    """Each pass notes where a node came from, with a deep copy of all the earlier notes."""

    def initialize_quickly(source: Any, node: Any, *options: Any, **named: Any) -> None:
        bare = node and SimpleNamespace(
            name=node.name, target=node.target, graph=node.graph, meta={}
        )
        initialize(source, bare, *options, **named)
        source.from_node = list(node.meta.get("from_node", ())) if node else []

    return initialize_quickly


def _unless_decomposed(decompose: _Function) -> _Function:
    """ExecuTorch traces twice more what the partitioner has just decomposed, to the same effect."""
    results: WeakKeyDictionary[ExportedProgram, list[Any]] = WeakKeyDictionary()

    def calls(program: ExportedProgram) -> list[Any]:
        return [(node, node.target, node.args, node.kwargs) for node in program.graph.nodes]

    def decompose_if_needed(program: ExportedProgram, table: Any = None, **named: Any) -> Any:
        is_plain = table is not None and not named and not any(program.graph_module.children())
        if is_plain and results.get(program) == calls(program):
            # Reading a size is in the table, but decomposes to itself.
            targets = {node.target for node in program.graph.nodes} - {torch.ops.aten.sym_size.int}
            if not any(target in table for target in targets):
                return program
        result = decompose(program, table, **named)
        results[result] = calls(result)
        return result

    return decompose_if_needed


def _outline(value: Any) -> tuple[Any, ...]:
    """All of an argument that a result's shape can depend on. A real tensor has no such outline."""
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    if isinstance(value, SYMBOLIC):
        return type(value), value.node.shape_env, value.node.expr
    if not isinstance(value, torch.Tensor):
        return type(value), value
    if getattr(value, "constant", value) is not None or value.layout is not torch.strided:
        raise LookupError
    kind = value.dtype, value.device, value.requires_grad, value.is_conj(), value.is_neg()
    place = _outline((value.shape, value.stride(), value.storage_offset()))
    return vars(value)["fake_mode"], kind, place


def _recalled(results: dict[Hashable, Any], call: Any, compute: Callable[[], Any]) -> Any:
    """The fake tensors that an earlier call with the same outline gave."""
    try:
        key = _outline(call)
        if key in results:
            return results[key]
    except (LookupError, TypeError):
        return compute()
    result = compute()
    with suppress(LookupError):
        _outline(result)
        results[key] = result
    return result


def _has_sizes_from_data(module: torch.nn.Module) -> bool:
    """torch remembers those on the tensor that they came from, so no two nodes may share one."""
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    return any(depends_on_data(node.meta.get("val")) for each in graphs for node in each.nodes)


def _with_known_shapes(run_pass: _Function) -> _Function:
    """Eight passes each work out every call's result anew, which is slow with symbolic sizes."""
    results: dict[Hashable, Any] = {}

    def call(_: Interpreter, target: Any, args: Any, kwargs: Any) -> Any:
        schema, compute = getattr(target, "_schema", None), partial(target, *args, **kwargs)
        if schema is None or any(each.alias_info for each in schema.arguments):
            return compute()
        return _recalled(results, (target, args, tuple(kwargs.items())), compute)

    def run_quickly(graph_pass: Any, module: GraphModule) -> Any:
        if _has_sizes_from_data(module):
            return run_pass(graph_pass, module)
        with patch.object(Interpreter, "call_function", call):
            return run_pass(graph_pass, module)

    return run_quickly


def _with_known_results(run_delegate: _Function) -> _Function:
    """Each later pass runs a delegate's whole graph again, to learn the shapes of its results."""
    results: dict[Hashable, Any] = {}

    def run_once(delegate: Any, *args: Any) -> Any:
        compute = partial(run_delegate, delegate, *args)
        if _has_sizes_from_data(delegate.original_module.graph_module):
            return compute()
        return _recalled(results, (delegate, args), compute)

    return run_once


BEFORE_EXECUTORCH_1_6: dict[str, Callable[[_Function], _Function]] = {
    "torch.fx.traceback.NodeSource.__init__": _sharing_history,
    "torch.export.ExportedProgram.run_decompositions": _unless_decomposed,
    "torch._export.pass_base._ExportPassBaseDeprecatedDoNotUse.call": _with_known_shapes,
    "executorch.exir.pass_base._ExportPassBase.call": _with_known_shapes,
    "torch._higher_order_ops.executorch_call_delegate.call_delegate_cpu": _with_known_results,
}
SHORTCUTS: dict[str, Callable[[_Function], _Function]] = {
    "torch._export.utils._materialize_cpp_cia_ops": cache,  # lists every operator, again and again
    "torch.export._trace._populate_param_buffer_metadata_to_new_gm": _with_one_reading,
    "torch.export.exported_program._populate_param_buffer_metadata_to_new_gm": _with_one_reading,
    "torch.export._unlift._assign_attr": _at_the_owner,
}
if TorchVersion(metadata.version("executorch")) < "1.6":
    SHORTCUTS |= BEFORE_EXECUTORCH_1_6
