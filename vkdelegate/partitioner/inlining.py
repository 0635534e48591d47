"""Writes the bodies of branches and loops into the graph around them, between markers.

All that follows then treats them as it does other calls: decomposition, folding, precision and
quantization. The compiler makes bodies of them again.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node

from vkdelegate.backend import calls, constants, flow
from vkdelegate.errors import ExportError
from vkdelegate.partitioner.body_effects import attribute, changed_by, is_private
from vkdelegate.partitioner.marks import FLOW, LEFT_OUT, mark, mark_of

_Stack = dict[str, tuple[str, str]]  # the path and the class of each module around a call

_aten = torch.ops.aten
_LOOP = "while_loop"
_CONTROL_FLOW = ("cond", "scan", "map_impl", _LOOP)
_NO_GRAD = "wrap_with_set_grad_enabled"
_CLASSES = "vkdelegate_module_classes"
_MODULES = "nn_module_stack"
_PLACE = (_MODULES, "stack_trace", "source_fn_stack", "custom")
_NUMBER_TYPES: dict[type, torch.dtype] = {
    bool: torch.bool,
    torch.SymBool: torch.bool,
    int: torch.int64,
    torch.SymInt: torch.int64,
}


def has_control_flow(module: torch.nn.Module, kinds: Container[str] = _CONTROL_FLOW) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return any(calls.name_of(node) in kinds for graph in graphs for node in graph.nodes)


def inline_bodies(
    program: ExportedProgram, max_turns: int, unrolled: bool, left_out: Mapping[int, str]
) -> ExportedProgram:
    """Marks number the outermost calls. `left_out` has reasons to keep some as they are."""
    classes = program.graph_module.meta.get(_CLASSES, {})
    if any(map(has_control_flow, _wrapped(program.graph_module))):  # as by autocast
        program = program.run_decompositions({})
    held = constants.held_tensors(program)
    origins = constants.trace_origins(program.graph, held, ())
    direct = {node for node, origin in origins.items() if origin.weights or node in held}
    inliner = _Inliner(direct, (max_turns, unrolled), left_out)
    inputs = [inliner.copy(node, {}) for node in program.graph.find_nodes(op="placeholder")]
    for twin, node in zip(inputs, program.graph.find_nodes(op="placeholder")):
        if node in held and held[node].kind is InputKind.PARAMETER:
            inliner.owners[twin] = _owners(str(held[node].target), classes)
    results = inliner.run(program.graph_module, inputs)
    inliner.graph.output(tuple(results))

    inlined = copy.copy(program)
    inlined._graph_module = GraphModule(inliner.attributes, inliner.graph)
    inlined.graph_module.meta.update(program.graph_module.meta)
    tensors = {name: x for name, x in inliner.attributes.items() if isinstance(x, torch.Tensor)}
    inlined._constants = {**program.constants, **tensors}
    specs = [
        replace(spec, arg=replace(spec.arg, name=each.name)) if isinstance(each, Node) else spec
        for spec, each in zip(program.graph_signature.output_specs, results, strict=True)
    ]
    inlined._graph_signature = replace(program.graph_signature, output_specs=specs)
    return inlined


def note_modules(program: ExportedProgram, modules: Iterable[tuple[str, object]]) -> None:
    """torch does not record which modules a body calls, so they are told by their weights."""
    classes = {path: f"{type(each).__module__}.{type(each).__qualname__}" for path, each in modules}
    program.graph_module.meta[_CLASSES] = classes


def _owners(name: str, classes: Mapping[str, str]) -> _Stack:
    """The modules around a weight."""
    parts = name.split(".")
    paths = (".".join(parts[:length]) for length in range(len(parts)))
    return {path: (path, classes.get(path, "torch.nn.modules.module.Module")) for path in paths}


def left_out_because(node: Node) -> str | None:
    reason: str | None = mark_of(node, LEFT_OUT)  # torch hands marks on to the nodes that it adds
    return reason if calls.name_of(node) in _CONTROL_FLOW else None


def _wrapped(module: GraphModule) -> Iterator[torch.nn.Module]:
    """The graphs of calls that are not inlined here."""
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(inner := attribute(module, node), GraphModule):
            is_inlined = all(calls.name_of(n) in (*_CONTROL_FLOW, _NO_GRAD) for n in node.users)
            yield from _wrapped(inner) if is_inlined else [inner]


class _Inliner:
    """Bodies read the `direct` nodes as they are, so that weights stay weights."""

    def __init__(
        self, direct: Container[Node], limit: tuple[int, bool], left_out: Mapping[int, str]
    ) -> None:
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        self.owners: dict[Node, _Stack] = {}  # of parameters
        self._limit, self._left_out = limit, left_out
        self._was_direct, self._direct = direct, set[Node]()
        self._kinds: dict[Node, type] = {}  # of the examples
        self._around: list[Node] = []  # the calls that are being inlined, outermost first
        self._count = 0

    def run(self, module: GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """Appends its calls, and returns its results."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            args: Any = torch.fx.map_arg(node.args, values.__getitem__)
            name = calls.name_of(node)
            if node.op == "get_attr":
                values[node] = attribute(module, node)
            elif name == _NO_GRAD:
                values[node] = self.run(args[1], args[2:])
            elif name in _CONTROL_FLOW:
                values[node] = self._inline(node, args, values)
            elif calls.is_getitem(node) and isinstance(args[0], list):
                values[node] = args[0][args[1]]
            elif node.op == "call_function":
                values[node] = self.copy(node, values)
        (results,) = args
        return [*map(self._node, results if isinstance(results, list | tuple) else [results])]

    def copy(self, node: Node, values: Mapping[Node, Any]) -> Node:
        twin = self.graph.node_copy(node, lambda operand: self._node(values[operand]))
        self._kinds[twin] = type(node.meta.get("val"))
        if node in self._was_direct:
            self._direct.add(twin)
        if self._around:  # its symbols were the body's own
            twin.meta = {key: twin.meta[key] for key in twin.meta.keys() & {*_PLACE, "from_node"}}
            owners = [self.owners[each] for each in twin.all_input_nodes if each in self.owners]
            stacks = twin.meta.get(_MODULES), *owners, self._around[0].meta.get(_MODULES)
            twin.meta[_MODULES] = next(filter(None, stacks), {})
            mark(twin, FLOW, self._count)
        return twin

    def _node(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor | GraphModule):
            return value
        name = f"inlined_{len(self.attributes)}"
        self.attributes[name] = value
        return self.graph.get_attr(name)

    def _inline(self, node: Node, args: Sequence[Any], values: Mapping[Node, Any]) -> Any:
        self._count += not self._around
        if self._count in self._left_out:
            bodies = [each for each in args if isinstance(each, GraphModule)]
            if calls.name_of(node) == _LOOP or any(has_control_flow(b, [_LOOP]) for b in bodies):
                raise ExportError(
                    f"The {calls.name_of(node)} at {calls.source_of(node)} cannot run on the GPU: "
                    f"{self._left_out[self._count]}. ExecuTorch runs no while_loop on the CPU."
                )
            twin = self.copy(node, values)
            mark(
                twin,
                LEFT_OUT,
                f"control flow goes to the GPU only whole: {self._left_out[self._count]}",
            )
            return twin
        self._around.append(node)
        inline: Callable[..., list[Any]] = getattr(self, f"_{calls.name_of(node)}")
        tensors = iter(inline(*args))
        # Only tensors cross the edge of a body.
        results = [x if x is None else self._like(next(tensors), type(x)) for x in node.meta["val"]]
        self._around.pop()
        return results

    def _cond(self, holds: Any, first: GraphModule, second: GraphModule, operands: Any) -> Any:
        holds, changed = self._tensor(holds), sorted({*changed_by(first), *changed_by(second)})
        bodies: list[Any] = []
        for branch in first, second:
            body, (_, *inside), _ = self._enter([holds], operands, changed)
            bodies += (
                body,
                self._tensors([*self.run(branch, inside), *(inside[i] for i in changed)]),
            )
        results = self._marker(flow.cond, holds, *bodies, count=len(bodies[1]))
        self._write_back([operands[at] for at in changed], results)
        return results

    def _map_impl(self, step: GraphModule, rows: Any, operands: Any) -> Any:
        return self._scan(step, (), rows, operands)

    def _scan(self, step: GraphModule, first: Any, rows: Any, operands: Any) -> Any:
        count, changed = len(first), changed_by(step, len(first) + len(rows))
        carried = [*first, *(operands[at] for at in changed)]
        body, inside, row = self._enter(carried, operands, rows=rows)
        carries, others = self._parted(inside, first, changed)
        results = self.run(step, [*carries, *row, *others])
        results[count:count] = [others[at] for at in changed]
        results = self._tensors(results)
        results = self._marker(flow.scan, body, results, len(carried), count=len(results))
        self._write_back(carried[count:], results[: len(carried)])
        return results[:count] + results[len(carried) :]

    def _while_loop(self, test: GraphModule, step: GraphModule, first: Any, operands: Any) -> Any:
        """The test runs once before the loop, and then at the end of each turn."""
        changed = sorted({*changed_by(test, len(first)), *changed_by(step, len(first))})
        given = list[Any](self._around[-1].args)[2]
        if any(at < len(first) and not is_private(given[at]) for at in changed_by(step)):
            raise ExportError(
                f"The loop at {calls.source_of(self._around[-1])} changes a tensor that it carries "
                "in place, and the model may use that tensor elsewhere. Give the loop a clone."
            )
        (holds,) = self._tensors(self.run(test, [*first, *operands]))
        carried = [*first, *(operands[at] for at in changed)]
        body, inside, _ = self._enter(carried, operands, after=holds)
        carries, others = self._parted(inside, first, changed)
        carries = self.run(step, [*carries, *others])
        goes_on = self.run(test, [*carries, *others])
        results = self._tensors([*carries, *(others[at] for at in changed), *goes_on])
        results = self._marker(
            flow.while_loop, holds, body, results, *self._limit, count=len(carried)
        )
        self._write_back(carried[len(first) :], results)
        return results

    def _enter(
        self,
        leading: Sequence[Any],
        operands: Sequence[Any],
        changed: Container[int] = (),
        rows: Sequence[Node] = (),
        after: Node | None = None,
    ) -> tuple[Node, list[Any], list[Node]]:
        """Starts a body. Gives its name, what stands there for both lists, and the rows."""
        passing = {
            at: each
            for at, each in enumerate(operands)
            if at in changed or not (self._kind(each) in _NUMBER_TYPES or each in self._direct)
        }
        whole = self._tensors([*leading, *passing.values(), after])
        body, *inside = self._marker(flow.enter, whole, rows, count=1 + len(whole) + len(rows))
        entered = dict(zip(passing, inside[len(leading) :]))
        others = [entered.get(at, each) for at, each in enumerate(operands)]
        return body, [*inside[: len(leading)], *others], inside[len(whole) :]

    def _parted(
        self, inside: list[Any], first: Sequence[Any], changed: Sequence[int]
    ) -> tuple[list[Any], list[Any]]:
        """A loop's carries and its other operands. Those that it changes are carried too."""
        carries = [self._like(each, self._kind(old)) for each, old in zip(inside, first)]
        others = inside[len(first) + len(changed) :]
        for at, each in zip(changed, inside[len(first) :]):
            others[at] = each
        return carries, others

    def _write_back(self, operands: Sequence[Node], results: Sequence[Node]) -> None:
        for operand, result in zip(reversed(operands), reversed(results)):
            self._call(_aten.copy_.default, operand, result)

    def _kind(self, value: Any) -> type:
        return self._kinds.get(value, torch.Tensor) if isinstance(value, Node) else type(value)

    def _tensors(self, values: Sequence[Any]) -> list[Node]:
        return [self._tensor(each) for each in values if each is not None]

    def _tensor(self, value: Any) -> Any:
        dtype = _NUMBER_TYPES.get(self._kind(value))
        return (
            value if dtype is None else self._call(_aten.scalar_tensor.default, value, dtype=dtype)
        )

    def _like(self, tensor: Node, kind: type) -> Node:
        if kind not in _NUMBER_TYPES:
            return tensor
        number = self._call(_aten.item.default, tensor)
        self._kinds[number] = kind
        return number

    def _marker(self, target: Any, *args: Any, count: int) -> list[Node]:
        call = self._call(target, *args)
        return [self._call(operator.getitem, call, index) for index in range(count)]

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node, origin = self.graph.call_function(target, args, kwargs), self._around[-1]
        node.meta = {key: origin.meta[key] for key in _PLACE if key in origin.meta}
        node.meta[_MODULES] = origin.meta.get(_MODULES) or self._around[0].meta.get(_MODULES, {})
        mark(node, FLOW, self._count)
        return node
