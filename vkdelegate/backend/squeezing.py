"""A squeeze drops a dynamic dimension whenever that is 1, but the trace took it for larger.

The GPU drops it too, as PyTorch would. That is right only while no later call was decomposed for
the rank that the trace saw.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from vkdelegate.backend import calls
from vkdelegate.backend.calls import Call
from vkdelegate.backend.guards import Guard
from vkdelegate.backend.symbols import depends_on_data

_FOR_ANY_RANK = frozenset(
    f"aten.{name}"
    for name in (
        *("_to_copy", "alias_copy", "clone", "full_like", "linear", "native_layer_norm"),
        *("rms_norm", "squeeze_copy", "unsqueeze_copy", "where"),
    )
)
_ALONG_DIMENSIONS = frozenset(
    f"aten.{name}"
    for name in (
        *("_log_softmax", "_softmax", "amax", "amin", "any", "argmax", "argmin", "cumsum", "max"),
        *("mean", "min", "prod", "sort", "sum", "topk", "var"),
    )
)
_INDEXED = ("aten.index", "aten.index_select", "aten.index_put", "aten.index_add")


def squeeze_guards(graph: Graph, may_follow: Callable[[Node, Node], bool]) -> Iterator[Guard]:
    """That a squeezed size is not 1, wherever another rank would reach a call that minds.

    `may_follow` says whether a value of any rank can get from a node to one of its users.
    """
    for node in graph.nodes:
        dynamic = squeezed_sizes(node)
        if dynamic and _rank_matters(node, may_follow):
            place = " at ".join(filter(None, ("a squeeze", calls.source_of(node))))
            yield from ((sympy.Ne(size, 1), place) for size in dynamic)


def as_traced(node: Node, call: Call) -> Call:
    """The same guard where a size depends on data: a squeeze that fails rather than drop that."""
    if not squeezed_sizes(node) or "dim" not in call.args:
        return call
    shape, dims = call.args["self"].meta["val"].shape, call.args["dim"]
    dims = (dims,) if isinstance(dims, int) else dims
    kept = tuple(dim for dim in dims if depends_on_data(shape[dim]))
    if not kept or not _rank_matters(node, lambda *_: True):
        return call
    others = tuple(dim for dim in dims if dim not in kept)
    return Call("fused.squeeze_but", {"self": call.args["self"], "dim": others, "kept": kept})


def squeezed_sizes(node: Node) -> list[Any]:
    """The dynamic sizes that a call drops if they are 1, as SymPy expressions."""
    if not calls.name_of(node).startswith("aten.squeeze"):
        return []
    shape = node.all_input_nodes[0].meta["val"].shape
    dims: Any = node.args[1] if node.args[1:] else node.kwargs.get("dim", range(len(shape)))
    sizes = [shape[dim] for dim in ((dims,) if isinstance(dims, int) else dims) if shape]
    return [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]


def _rank_matters(squeeze: Node, may_follow: Callable[[Node, Node], bool]) -> bool:
    reached = [squeeze]
    for node in reached:
        for user in node.users:
            if not may_follow(node, user):
                return True
            if user in reached or user.op == "output" or calls.name_of(user) == "aten.view_copy":
                continue
            if _is_only_an_index(node, user) and calls.name_of(user) != "aten.index.Tensor":
                continue
            if not (_suits_any_rank(user) or _is_only_an_index(node, user)):
                return True
            reached.append(user)
    return False


def _is_only_an_index(node: Node, user: Node) -> bool:
    """An index of rank 0 means what one of one element does, but for the rank of `x[index]`."""
    if calls.without_overload(calls.name_of(user)) not in _INDEXED:
        return False
    roles = {name for name, operand in calls.describe(user).operands() if operand is node}
    return roles <= {"index", "indices"}


def _suits_any_rank(node: Node) -> bool:
    name, target = calls.without_overload(calls.name_of(node)), calls.overload(node)
    if name in _ALONG_DIMENSIONS:
        dims = calls.describe(node).args.get("dim")
        return all(dim < 0 for dim in ((dims,) if isinstance(dims, int) else dims or ()))
    is_pointwise = target is not None and torch.Tag.pointwise in target.tags
    return is_pointwise or calls.is_getitem(node) or name in _FOR_ANY_RANK
