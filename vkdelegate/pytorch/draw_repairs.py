"""What compat.py patches in, so that random operators get through tracing and lowering."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def _like_the_first(mode: Any, function: Any, x: torch.Tensor, *rest: Any, **named: Any) -> Any:
    with mode:
        return x.new_empty(x.shape)


# torch finds these shapes only by running the operator, which it cannot do at a dynamic size.
SHAPE_RULES = dict.fromkeys(
    [aten._sample_dirichlet.default, aten.binomial.default], _like_the_first
)


def without_keywords(name_of: Callable[[Any], str]) -> Callable[[Any], str]:
    """A graph's code would call `aten.random_.from`, which is not Python."""

    def legal_name_of(function: Any) -> str:
        name = name_of(function)
        owner, _, last = name.rpartition(".")
        return f"getattr({owner}, 'from')" if last == "from" else name

    return legal_name_of
