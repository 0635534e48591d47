"""How ExecuTorch lays out and plans the tensors that lie outside the delegates."""

from __future__ import annotations

from typing import Any

import torch
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from executorch.exir.tensor import TensorSpec, contiguous_stride_from_shape
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from vkdelegate.backend import calls
from vkdelegate.backend.guards import user_inputs
from vkdelegate.backend.symbols import SYMBOLIC, depends_on_data, example
from vkdelegate.format.blob_checks import MAX_SIZE
from vkdelegate.pytorch.runnable import cpu_calls

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def to_executorch(edge: EdgeProgramManager, uses_cpu: bool) -> Any:
    programs = list(map(edge.exported_program, edge.methods))
    for program in programs:
        _drop_unused_weights(program)
    row_major = uses_cpu and all(map(_can_be_row_major, programs))
    for program in programs if row_major else ():
        _store_row_major(program)
    # Only CPU kernels need room for inputs and outputs. Without it, ExecuTorch would put the
    # output that reports a changed input on top of that input.
    room = uses_cpu or any(program.graph_signature.user_inputs_to_mutate for program in programs)
    planning = _Planning(alloc_graph_input=room, alloc_graph_output=room)
    planning.row_major = row_major
    config = ExecutorchBackendConfig(memory_planning_pass=planning)
    if not uses_cpu:
        config.sym_shape_eval_pass = _Bounding()
    return edge.to_executorch(config)


def _drop_unused_weights(program: ExportedProgram) -> None:
    """ExecuTorch would store them at full precision, even if another method's delegate has them."""
    signature = program.graph_signature
    written = set(signature.buffers_to_mutate.values())
    for spec, node in list(zip(signature.input_specs, program.graph.find_nodes(op="placeholder"))):
        if spec.kind in _WEIGHTS and not node.users and spec.target not in written:
            signature.input_specs.remove(spec)
            program.graph.erase_node(node)
    program.graph_module.recompile()


class _Bounding(ConstraintBasedSymShapeEvalPass):  # type: ignore[misc]
    """ExecuTorch insists on a bound for each size, though `vkdelegate.load` needs none."""

    def call(self, graph_module: torch.fx.GraphModule) -> Any:
        for node in graph_module.graph.nodes:
            for spec in pytree.tree_leaves(node.meta.get("spec")):
                if isinstance(spec, TensorSpec) and any(map(_is_unbounded, spec.shape)):
                    spec.shape = [1 if _is_unbounded(size) else size for size in spec.shape]
                    spec.stride = contiguous_stride_from_shape(spec.shape)
        return super().call(graph_module)


def _is_unbounded(size: Any) -> bool:
    return (
        depends_on_data(size) and size.node.shape_env.bound_sympy(size.node.expr).upper > MAX_SIZE
    )


class _Planning(MemoryPlanningPass):  # type: ignore[misc]
    """Also gives each dynamic integer input its type. ExecuTorch would record it as None."""

    row_major = False  # its kernels fail on operands of mixed layouts, and many on channels-last

    def run(self, graph_module: torch.fx.GraphModule, graph_signature: Any = None) -> Any:
        for node in graph_module.graph.find_nodes(op="placeholder"):
            if isinstance(node.meta.get("val"), SYMBOLIC):
                node.meta["spec"] = example(node.meta["val"])
        for module in graph_module.modules() if self.row_major else ():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                _make_row_major(node)
        return super().run(graph_module, graph_signature)


def _can_be_row_major(program: ExportedProgram) -> bool:
    """Not where the layout is part of the method's interface, or of a call's meaning."""
    inputs = [value for value in user_inputs(program).values() if isinstance(value, torch.Tensor)]
    strides = [[example(stride) for stride in tensor.stride()] for tensor in inputs]
    return all(each == sorted(each, reverse=True) for each in strides) and not any(
        calls.name_of(node) == "aten.as_strided_copy" for node in cpu_calls(program)
    )


def _store_row_major(program: ExportedProgram) -> None:
    for holder in (program.state_dict, program.constants):
        for name, tensor in holder.items():
            if isinstance(tensor, torch.Tensor) and not tensor.is_contiguous():
                holder[name] = tensor.detach().contiguous()
                if isinstance(tensor, torch.nn.Parameter):
                    holder[name] = torch.nn.Parameter(holder[name], requires_grad=False)


def _make_row_major(node: torch.fx.Node) -> None:
    if order := node.kwargs.get("dim_order"):
        node.update_kwarg("dim_order", sorted(order))  # type: ignore[arg-type,type-var]
    for spec in pytree.tree_leaves(node.meta.get("spec")):
        if isinstance(spec, TensorSpec) and list(spec.dim_order) != sorted(spec.dim_order):
            spec.dim_order = tuple(sorted(spec.dim_order))
            spec.stride = contiguous_stride_from_shape(spec.shape)
