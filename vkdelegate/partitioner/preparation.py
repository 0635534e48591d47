"""Prepares an ATen program so that it can become one delegate."""

from __future__ import annotations

import copy
from collections import Counter, namedtuple
from collections.abc import Callable
from typing import Any

import torch
from executorch.exir.tracer import _default_decomposition_table
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Node
from torch.utils import _pytree as pytree

from vkdelegate.backend import calls
from vkdelegate.backend.acceptance import accept
from vkdelegate.backend.constants import LIFTED_SCALAR, TOKEN_BUFFER, returned
from vkdelegate.backend.data_sizes import checks_on_data
from vkdelegate.backend.placement import cone, is_assertion, only_asserted
from vkdelegate.backend.symbols import depends_on_data
from vkdelegate.errors import UnsupportedError
from vkdelegate.ops import OPERATORS
from vkdelegate.partitioner import decompositions

# ExecuTorch removes these where they change nothing, which can make two outputs one.
_MAYBE_IDENTITIES = ("aten.alias", "aten.slice", "aten.slice_copy", "aten._to_copy", "aten.copy")


def decompose(program: ExportedProgram, selected: Callable[[Node], bool]) -> ExportedProgram:
    """Decomposes all but the operators that the GPU runs whole, in the forms that they have here.

    This cannot wait for ExecuTorch, which asks what to keep before the operators inside composite
    ones have come to light.
    """
    program, kept = _with_own_tables(program), set(filter(is_whole, OPERATORS))
    while True:
        table = _default_decomposition_table()
        table.update(decompositions.DECOMPOSITIONS)
        for target in [target for target in table if calls.operator_name(target) in kept]:
            table.pop(target)
        program = program.run_decompositions(table)
        refused = {
            calls.name_of(node)
            for module in program.graph_module.modules()
            if isinstance(module, torch.fx.GraphModule)
            for node in module.graph.nodes
            if calls.name_of(node) in kept
            and not (module is program.graph_module and selected(node) and _is_accepted(node))
        }
        if not refused:
            _drop_data_checks(program)
            return program
        kept -= refused


def _with_own_tables(program: ExportedProgram) -> ExportedProgram:
    """Lowering adds and removes tensors, in tables that it would share with the caller."""
    program = copy.copy(program)
    program._state_dict, program._constants = dict(program.state_dict), dict(program.constants)
    return program


def _drop_data_checks(program: ExportedProgram) -> None:
    """ExecuTorch drops them too, but only after it has objected to their operators.

    Those stay that the GPU can make, and those that torch may need to work out a shape.
    """
    serving = only_asserted(program.graph)
    possible = [
        check
        for check in checks_on_data(program.graph)
        if all(_is_accepted(calls.producer(node)) for node in cone(check, serving))
    ]
    unchecked = only_asserted(program.graph, possible)
    on_data, needed = set[Node](), set[Node]()
    for node in program.graph.nodes:
        if calls.producer(node) not in unchecked:
            if depends_on_data(node.meta.get("val")):
                needed.add(node)
        elif not needed.isdisjoint(node.all_input_nodes):
            needed.add(node)
        elif calls.name_of(node) == calls.ITEM or not on_data.isdisjoint(node.all_input_nodes):
            on_data.add(node)
    if checks := list(filter(is_assertion, on_data)):
        for node in checks:
            program.graph.erase_node(node)
        program.graph.eliminate_dead_code()
        program.graph_module.recompile()


def is_whole(name: str) -> bool:
    return name in OPERATORS and OPERATORS[name].whole


def whole_operators(program: ExportedProgram) -> list[Any]:
    """The operators that `decompose` has kept."""
    targets = {node.target for node in program.graph.nodes}
    return [
        target
        for target in targets
        if isinstance(target, torch._ops.OpOverload) and is_whole(calls.operator_name(target))
    ]


def separate_outputs(program: ExportedProgram) -> None:
    """Clones each output that is a held tensor or an input, or doubles as a buffer's new contents.

    ExecuTorch can lower none of those into a delegate.
    """
    graph, specs = program.graph, program.graph_signature.output_specs
    outputs = returned(graph)
    roots = [_root(output) for output in outputs]
    uses = Counter(roots)
    written = {root for root, spec in zip(roots, specs) if spec.kind is not OutputKind.USER_OUTPUT}
    for position, (output, root, spec) in enumerate(zip(list(outputs), roots, specs)):
        if not isinstance(spec.arg, TensorArgument):
            continue
        if root.op == "placeholder" or (root in written and uses[root] > 1):
            with graph.inserting_before(graph.output_node()):
                clone = graph.call_function(torch.ops.aten.clone.default, (output,))
            with output.meta["val"].fake_mode:
                clone.meta["val"] = output.meta["val"].clone()
            clone.meta["nn_module_stack"] = output.meta.get("nn_module_stack", {})
            outputs[position] = clone
            spec.arg = TensorArgument(clone.name)
    graph.output_node().args = (tuple(outputs),)
    program.graph_module.recompile()


def add_token(program: ExportedProgram) -> None:
    """Gives a method that only changes buffers, such as a reset, one more buffer to write.

    That one stays outside the delegate, which thus has a result and is not removed as dead code.
    """
    graph, signature = program.graph, program.graph_signature
    kinds = {spec.kind for spec in signature.output_specs if isinstance(spec.arg, TensorArgument)}
    if kinds != {OutputKind.BUFFER_MUTATION}:
        return
    outputs = returned(graph)
    token = _add_buffer(program, TOKEN_BUFFER, torch.zeros(1), outputs[0].meta["val"].fake_mode)
    with graph.inserting_before(graph.output_node()):
        update = graph.call_function(torch.ops.aten.full.default, ([1], 0.0))
    with token.meta["val"].fake_mode:
        update.meta["val"] = torch.zeros(1)
    graph.output_node().args = ((update, *outputs),)
    signature.output_specs.insert(
        0, OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(update.name), TOKEN_BUFFER)
    )
    program.graph_module.recompile()


def lift_scalars(program: ExportedProgram) -> None:
    """Makes buffers of the numbers that stand for tensors, where ExecuTorch would misplace them.

    It puts its own in front of the first input, and fails if there is none or that one is fixed.
    """
    specs = program.graph_signature.input_specs
    first = next((spec.arg for spec in specs if spec.kind is InputKind.USER_INPUT), None)
    if first is not None and not isinstance(first, ConstantArgument):
        return
    for node in list(program.graph.nodes):
        target = calls.overload(node)
        for position, parameter in enumerate(target._schema.arguments if target else ()):
            is_positional = position < len(node.args)
            number = node.args[position] if is_positional else node.kwargs.get(parameter.name)
            if isinstance(number, int | float) and isinstance(parameter.type, torch.TensorType):
                name, mode = f"{LIFTED_SCALAR}_{len(specs)}", calls.results(node)[0].fake_mode
                buffer = _add_buffer(program, name, torch.tensor(number), mode)
                if is_positional:
                    node.update_arg(position, buffer)
                else:
                    node.update_kwarg(parameter.name, buffer)
    program.graph_module.recompile()


def drop_tuple_names(program: ExportedProgram) -> None:
    """Makes plain tuples of named ones, such as the result of `topk`, that a file cannot name."""

    def rebuild(spec: Any) -> Any:
        if spec.is_leaf():
            return spec
        children = [rebuild(spec.child(index)) for index in range(spec.num_children)]
        kind = spec.context if spec.type is namedtuple else spec.type
        entry = pytree.SUPPORTED_SERIALIZED_TYPES.get(kind)
        is_named = entry and entry.serialized_type_name != pytree.NO_SERIALIZED_TYPE_NAME_FOUND
        if issubclass(kind, tuple) and not is_named:
            return pytree.TreeSpec(tuple, None, children)
        return pytree.TreeSpec(spec.type, spec.context, children)

    signature: Any = program.module_call_graph[0].signature
    signature.out_spec = rebuild(signature.out_spec)


def _add_buffer(program: ExportedProgram, name: str, tensor: torch.Tensor, fake_mode: Any) -> Node:
    graph, specs = program.graph, program.graph_signature.input_specs
    position = sum(spec.kind is InputKind.PARAMETER for spec in specs)
    with graph.inserting_before(list(graph.nodes)[position]):
        node: Node = graph.placeholder(f"b{name}")
    node.meta["val"] = fake_mode.from_tensor(tensor, static_shapes=True)
    specs.insert(position, InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, True))
    program.state_dict[name] = tensor
    return node


def _root(output: Any) -> Any:
    while isinstance(output, Node):
        name = calls.without_overload(calls.name_of(output))
        if name not in _MAYBE_IDENTITIES:
            break
        output = output.args[1 if name == "aten.copy" else 0]
    return output


def _is_accepted(node: Node) -> bool:
    try:
        accept(node)
    except UnsupportedError:
        return False
    return True
