"""Makes training fail, where results without a history would let it go on in silence."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NoReturn

import torch
from torch import fx

from vkdelegate.backend.constants import returned
from vkdelegate.errors import UnsupportedError


def refuse(ctx: Any, *_: Any) -> NoReturn:
    raise UnsupportedError("The vkdelegate backend is for inference. Train without it.")


def without_backward(
    run: Callable[..., Any], graph: fx.GraphModule, written: Collection[int]
) -> Callable[..., Any]:
    """`run`, but whatever Dynamo's `graph` would give a history gets one that raises an error."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    inputs = [position for position in written if _has_history(placeholders[position])]
    outputs = [at for at, node in enumerate(returned(graph.graph)) if _has_history(node)]
    if not inputs and not outputs:
        return run
    anchor = torch.zeros((), requires_grad=True)

    def run_and_mark(*args: Any) -> Any:
        results = list(run(*args))
        with torch.enable_grad():
            for position in inputs:
                _Written.apply(args[position], anchor)  # type: ignore[no-untyped-call]
            for at in outputs:
                if not any(results[at] is args[position] for position in inputs):
                    results[at] = _Result.apply(results[at].detach, anchor)  # type: ignore[no-untyped-call]
        return tuple(results)

    return run_and_mark


def _has_history(node: Any) -> bool:
    example = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return isinstance(example, torch.Tensor) and example.requires_grad and not example.is_leaf


class _Result(torch.autograd.Function):
    """Takes the result as a function: a tensor that passed through could not be written later."""

    @staticmethod
    def forward(context: Any, result: Callable[[], torch.Tensor], anchor: torch.Tensor) -> Any:
        return result()

    backward = staticmethod(refuse)


class _Written(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> Any:
        context.mark_dirty(tensor)
        return tensor

    backward = staticmethod(refuse)
