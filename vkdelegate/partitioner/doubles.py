"""Which calls on float64 go to the GPU. It has most in full, and would round the others."""

from __future__ import annotations

import torch
from torch.fx import Node

from vkdelegate.backend import calls
from vkdelegate.backend.acceptance import rounds_float64, stands_for_scalar
from vkdelegate.errors import ExportError

_CHOICES = ("auto", "cpu", "gpu")
_ASKED = "float64='cpu' keeps it there"
_RETURNED = "the GPU would round it to float32, and float64 is returned. float64='gpu' allows that"


class DoublePolicy:
    def __init__(self, choice: str) -> None:
        if choice not in _CHOICES:
            raise ExportError(f"float64 must be 'auto', 'cpu' or 'gpu', not {choice!r}.")
        self._choice = choice

    def objection(self, node: Node) -> str | None:
        """Why this call must not run on the GPU. One that export works out is exact anyway."""
        if self._choice == "gpu" or not computes_doubles(node):
            return None
        if self._choice == "cpu":
            return _ASKED
        return _RETURNED if _is_returned(node) and rounds_float64(node) else None


def computes_doubles(node: Node) -> bool:
    """Whether it takes or makes float64, other than a lone number beside narrower tensors."""
    return calls.has_doubles(node) and any(
        calls.is_double(each) and (each is node or not stands_for_scalar(each))
        for each in (node, *node.all_input_nodes)
    )


def _is_returned(node: Node) -> bool:
    """Whether a result in float64 is made of this one, with no narrower type on the way."""
    waiting, seen = [node], {node}
    while waiting:
        current = waiting.pop()
        for user in current.users if calls.is_double(current) else ():
            if user.op == "output" and current.meta["val"].dtype is torch.float64:
                return True
            if user not in seen and user.op != "output":
                seen.add(user)
                waiting.append(user)
    return False
