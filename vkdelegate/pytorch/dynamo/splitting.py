"""Splits AOTAutograd's graph into segments for the GPU, and the rest, which PyTorch runs.

Calls get numbered stages: even ones on the host, odd ones on the GPU. Most graphs have one segment.
Views and arithmetic on sizes have no stage, and are repeated wherever they are needed. So a segment
returns only whole, new tensors, and the views that the host takes of them alias as eager's do.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Container

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from vkdelegate.backend import calls
from vkdelegate.backend.acceptance import accept
from vkdelegate.backend.symbols import SYMBOLIC
from vkdelegate.errors import UnsupportedError
from vkdelegate.ops import OPERATORS

aten = torch.ops.aten

_Copies = dict[fx.Node, fx.Node]

# The GPU has layouts of its own.
_READ_LAYOUT = (
    aten.as_strided,
    aten.as_strided_copy,
    aten.as_strided_scatter,
    aten.sym_stride,
    aten.sym_storage_offset,
)
_ONLY_IN_LAPACK = {
    *(f"aten.linalg_{name}" for name in ("eig", "pinv", "ldl_factor_ex", "ldl_solve")),
    *("aten._linalg_eigvals", "aten.linalg_householder_product", "aten.geqrf", "aten.ormqr"),
}
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def split(
    module: fx.GraphModule,
    weights: Container[fx.Node],
    segment: Callable[[fx.GraphModule, list[int]], torch.nn.Module],
) -> fx.GraphModule:
    """`segment` makes what runs a graph, given which of its inputs are among `weights`."""
    stages = _stages(module.graph)
    members = defaultdict(list)
    for node, stage in stages.items():
        members[stage].append(node)

    graph = fx.Graph()
    copies = {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}

    def on_host(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, on_host)
        return copies[node]

    for stage, nodes in sorted(members.items()):
        if stage % 2 == 0:
            for node in nodes:
                on_host(node)
        elif results := [node for node in nodes if _is_read_outside(node, stage, stages)]:
            inner, inputs = _extract(results, stage, stages)
            held = [at for at, node in enumerate(inputs) if node in weights]
            module.add_module(f"segment{stage}", segment(fx.GraphModule(module, inner), held))
            call = graph.call_module(f"segment{stage}", tuple(map(on_host, inputs)))
            for at, node in enumerate(results):
                copies[node] = graph.call_function(operator.getitem, (call, at))

    writes = [on_host(node) for node in module.graph.nodes if _writes(node)]
    # A result that views an input's new contents must view the input itself.
    for node in module.graph.nodes:
        if _is_free(node) and isinstance(node.meta.get("val"), torch.Tensor | list | tuple):
            copies.pop(node, None)
    for node, write in zip(filter(_writes, module.graph.nodes), writes):
        if node.target is aten.copy_.default:
            copies[node.all_input_nodes[-1]] = write
    graph.node_copy(module.graph.output_node(), on_host)
    return fx.GraphModule(module, graph)


def _stages(graph: fx.Graph) -> dict[fx.Node, int]:
    stages: dict[fx.Node, int] = {}
    ready: dict[fx.Node, int] = {}  # the first stage in which a value can be had
    last_draw = 0
    for node in graph.nodes:
        ready[node] = stage = max((ready[each] for each in node.all_input_nodes), default=0)
        if node.op == "output" or _is_free(node) or _writes(node):
            continue
        if node.target is aten._assert_tensor_metadata.default:  # the trace has checked it
            continue
        if _draws(node):  # in eager's order, so that a seed gives the same numbers
            stage = last_draw = max(stage + stage % 2, last_draw)
        elif not calls.is_getitem(node):
            stage = stage + stage % 2 if _is_for_host(node) else stage | 1
        ready[node] = stages[node] = stage
    return stages


def _is_for_host(node: fx.Node) -> bool:
    target = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return True  # an input, or control flow
    operands = [each.meta.get("val") for each in node.all_input_nodes]
    values = [node.meta.get("val"), *operands]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return (
        target.overloadpacket in _READ_LAYOUT
        or not (target.namespace in ("aten", "prims") or calls.name_of(node) in OPERATORS)
        or not target._schema.returns  # an assertion
        or _is_refused_algebra(node)
        or bool(node.meta.get("unbacked_bindings"))  # a size or a number that depends on data
        or isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
        # Dynamo passes a float that varies as a float64 tensor.
        or (all(x.dim() == 0 for x in tensors) and any(x.dtype is torch.float64 for x in tensors))
    )


def _is_refused_algebra(node: fx.Node) -> bool:
    """ExecuTorch has no CPU kernels that factor matrices, and these may yet grow too large."""
    name = calls.name_of(node)
    if name not in OPERATORS:
        return calls.without_overload(name) in _ONLY_IN_LAPACK
    if OPERATORS[name].family not in ("linear_algebra", "orthogonal"):
        return False
    try:
        accept(node)
    except UnsupportedError:
        return True
    sides = [size for each in node.all_input_nodes for size in each.meta["val"].shape[-2:]]
    return any(isinstance(size, torch.SymInt) for size in sides)


def _is_free(node: fx.Node) -> bool:
    """Whether it is a view, a constant or arithmetic on sizes."""
    target = node.target
    if node.op != "call_function":
        return node.op == "get_attr"
    if calls.is_getitem(node):
        return _is_free(node.all_input_nodes[0])
    if not isinstance(target, torch._ops.OpOverload):
        is_number = isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
        return is_number and not isinstance(target, torch._ops.HigherOrderOperator)
    if target.overloadpacket in _READ_LAYOUT:
        return _changes_nothing(node)
    return target.is_view or target.overloadpacket in (aten.sym_size, aten.sym_numel)


def _changes_nothing(node: fx.Node) -> bool:
    """Pooling to 1x1 uses `as_strided` only to choose the strides of sizes that are 1."""
    if node.target is not aten.as_strided.default:
        return False
    old, new = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return (
        statically_known_true(sym_eq(tuple(old.shape), tuple(new.shape)))
        and (len(node.args) < 4 or node.args[3] is None or _is_new(node.all_input_nodes[0], new))
        and all(
            statically_known_true(size == 1) or statically_known_true(before == after)
            for size, before, after in zip(old.shape, old.stride(), new.stride())
        )
    )


def _is_new(node: fx.Node, view: torch.Tensor) -> bool:
    """Whether `node` starts a storage of its own, and `view` starts there too."""
    is_computed = node.op == "call_function" and not _is_free(node)
    return is_computed and statically_known_true(view.storage_offset() == 0)


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _draws(node: fx.Node) -> bool:
    if node.target is aten.scaled_dot_product_attention.default:
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_read_outside(node: fx.Node, stage: int, stages: dict[fx.Node, int]) -> bool:
    return any(
        _is_read_outside(user, stage, stages) if _is_free(user) else stages.get(user) != stage
        for user in node.users
        if user.target is not aten._assert_tensor_metadata.default
    )


def _extract(
    results: Collection[fx.Node], stage: int, stages: dict[fx.Node, int]
) -> tuple[fx.Graph, list[fx.Node]]:
    """The graph of one stage, and what its inputs are outside."""
    graph = fx.Graph()
    copies: _Copies = {}
    inputs: list[fx.Node] = []

    def copy(node: fx.Node) -> fx.Node:
        if node in copies:
            return copies[node]
        if stages.get(node, stage) != stage:
            inputs.append(node)
            made = graph.placeholder(node.name)
            made.meta["val"] = node.meta["val"]
        elif node.target is aten.as_strided.default:
            made = copy(node.all_input_nodes[0])
        else:
            made = graph.node_copy(node, copy)
            if made.target in _RESHAPES:  # an input's layout may have been what allowed it
                made.target = aten.reshape.default
        copies[node] = made
        return made

    for node in stages:
        if stages[node] == stage:
            copy(node)
    graph.output(tuple(copies[node] for node in results))
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node in inputs:
        if copies[node] > first_call:
            first_call.prepend(copies[node])
    return graph, inputs
