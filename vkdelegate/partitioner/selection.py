"""The user's lists of operators to allow and to block."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from vkdelegate.backend import calls
from vkdelegate.errors import ExportError
from vkdelegate.ops import OPERATORS

BLOCKED = "the operator is on the block list"
NOT_ALLOWED = "the operator is not on the allow list"


class OperatorList:
    """Holds a node if it names its operator, or one that the node was decomposed from."""

    def __init__(self, operators: Iterable[Any]) -> None:
        self._names = {_parse(each) for each in operators}

    def __contains__(self, node: Node) -> bool:
        if not self._names:
            return False
        return any(
            form in self._names
            for name in decomposed_from(node)
            for form in (name, f"{name}.default", calls.without_overload(name))
        )


def decomposed_from(node: Node) -> set[str]:
    """The node's operator, and those that it came from."""
    names = {calls.name_of(node)}
    sources = list(node.meta.get("from_node", ()))
    while sources:
        source = sources.pop()
        names.add(str(source.target).removesuffix(".default"))
        sources.extend(source.from_node)
    return names


def _parse(operator: Any) -> str:
    if hasattr(operator, "_schema"):
        operator = f"{operator._schema.name}.{operator._schema.overload_name or 'default'}"
    text = str(getattr(operator, "_qualified_op_name", operator)).replace("::", ".")
    for name in (f"aten.{text}", text):
        if name in OPERATORS or _torch_has(name):
            return name
    raise ExportError(
        f"{operator!r} is not an operator. Use a name such as 'mm' or 'aten.add.Tensor', or an "
        "object from torch.ops."
    )


def _torch_has(name: str) -> bool:
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part, None)
    return isinstance(found, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
