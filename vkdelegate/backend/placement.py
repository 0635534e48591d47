"""Decides what becomes of each call. The partitioner and the backend both ask, so they agree."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field

import torch
from torch.export.graph_signature import InputSpec
from torch.fx import Graph, Node

from vkdelegate.backend import calls
from vkdelegate.backend.acceptance import accept, fits_gpu
from vkdelegate.backend.calls import Call
from vkdelegate.backend.conditions import SIZE_ASSERTION
from vkdelegate.backend.constants import Origin, trace_origins, worth_storing
from vkdelegate.backend.data_sizes import checks_on_data
from vkdelegate.errors import UnsupportedError

_ASSERTIONS = (
    SIZE_ASSERTION,
    "aten._assert_async",
    "aten._assert_tensor_metadata",
    "aten.sym_constrain_range",
    "aten.sym_constrain_range_for_size",
)


@dataclass
class Placement:
    """A call that is not run, folded, refused or unchecked only feeds folded calls."""

    origins: dict[Node, Origin]  # of the values that are the same in all calls
    unchecked: set[Node]  # assertions that do not run, and what only they use
    run: dict[Node, Call] = field(default_factory=dict)
    folded: set[Node] = field(default_factory=set)
    refused: dict[Node, str] = field(default_factory=dict)


def place_calls(
    graph: Graph,
    constants: Mapping[Node, InputSpec],
    excluded: Collection[Node] = (),
    unfolded: Collection[Node] = (),
) -> Placement:
    """Places every call but the `excluded` ones, which run on the CPU. `unfolded` ones must run."""
    nodes = [n for n in graph.nodes if n.op == "call_function" and not calls.is_getitem(n)]
    placement = Placement(
        origins=trace_origins(graph, constants, {*excluded, *unfolded}),
        unchecked=only_asserted(graph, _checks_on_gpu(graph, excluded)),
    )
    absorbed: set[Node] = set()  # constant calls whose operands are not needed at run time
    for node in reversed(nodes):
        if node in excluded or node in placement.unchecked:
            continue
        origin = placement.origins.get(node)
        if origin and all(u in absorbed or u in placement.unchecked for u in calls.consumers(node)):
            absorbed.add(node)
            continue
        storable = origin is not None and not origin.unpacked and _is_storable(node)
        if not (origin and storable and worth_storing(node, origin)):
            try:
                placement.run[node] = accept(node, placement.origins)
                continue
            except UnsupportedError as error:
                if not storable:
                    placement.refused[node] = str(error)
                    continue
        placement.folded.add(node)
        absorbed.add(node)
    return placement


def is_assertion(node: Node) -> bool:
    return calls.without_overload(calls.name_of(node)) in _ASSERTIONS


def _checks_on_gpu(graph: Graph, excluded: Collection[Node]) -> set[Node]:
    """Those on data, unless the CPU has a part in one. Those on sizes become conditions."""
    checks = checks_on_data(graph)
    if checks and excluded:
        serving = only_asserted(graph)
        return {check for check in checks if not any(n in excluded for n in cone(check, serving))}
    return set(checks)


def cone(check: Node, serving: Container[Node]) -> list[Node]:
    """An assertion, the calls that only serve such, and those whose numbers it reads."""
    found = [check]
    for node in found:
        found += [
            each
            for each in node.all_input_nodes
            if each not in found
            and (each in serving or not isinstance(each.meta.get("val"), torch.Tensor))
        ]
    return found


def only_asserted(graph: Graph, kept: Container[Node] = ()) -> set[Node]:
    """The assertions but the `kept` ones, and the calls that only they use."""
    found = set()
    for node in reversed(graph.nodes):
        if node.op != "call_function" or calls.is_getitem(node) or node in kept:
            continue
        is_only_asserted = node.users and all(user in found for user in calls.consumers(node))
        if is_assertion(node) or is_only_asserted:
            found.add(node)
    return found


def _is_storable(node: Node) -> bool:
    return all(map(fits_gpu, calls.results(node)))
