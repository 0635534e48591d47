"""The operators that mark where the body of a branch or a loop starts and ends, as torch sees them.

They only have shapes. See format/flow.py.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from vkdelegate.backend import calls
from vkdelegate.format.flow import BODIES

_Shapes = Callable[..., list[Tensor]]


def _marker(parameters: str) -> Callable[[_Shapes], Any]:
    def define(shapes: _Shapes) -> Any:
        name = f"vkdelegate::{shapes.__name__}"
        # Without the tag, torch would take a counter that starts as a constant for one.
        tags = (torch.Tag.nondeterministic_seeded,)
        # ExecuTorch's checks take the first result of a plain `Tensor[]` for the whole list.
        torch.library.define(name, f"({parameters}) -> Tensor?[]", tags=tags)
        torch.library.register_fake(name, shapes)
        return getattr(torch.ops.vkdelegate, shapes.__name__).default

    return define


@_marker("Tensor[] whole, Tensor[] by_rows")
def enter(whole: list[Tensor], by_rows: list[Tensor]) -> list[Tensor]:
    body = torch.empty(by_rows[0].shape[:1] if by_rows else (), dtype=torch.bool)
    return [body, *_like(whole), *(_new(x, x.shape[1:]) for x in by_rows)]


@_marker("Tensor holds, Tensor first, Tensor[] if_true, Tensor second, Tensor[] if_false")
def cond(
    holds: Tensor, first: Tensor, if_true: list[Tensor], second: Tensor, if_false: list[Tensor]
) -> list[Tensor]:
    def either(one: Any, other: Any) -> Any:
        is_same = statically_known_true(one == other)
        return one if is_same else torch.library.get_ctx().new_dynamic_size()

    return [_new(a, [*map(either, a.shape, b.shape)]) for a, b in zip(if_true, if_false)]


@_marker("Tensor body, Tensor[] results, int carries")
def scan(body: Tensor, results: list[Tensor], carries: int) -> list[Tensor]:
    stacks = [_new(x, (body.shape[0], *x.shape)) for x in results[carries:]]
    return [*_like(results[:carries]), *stacks]


@_marker("Tensor holds, Tensor body, Tensor[] results, int max_turns, bool unrolled")
def while_loop(holds: Tensor, body: Tensor, results: list[Tensor], *limit: Any) -> list[Tensor]:
    return _like(results[:-1])


def _like(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [_new(x, x.shape) for x in tensors]


def _new(like: Tensor, shape: Sequence[Any]) -> Tensor:
    """Of a constant, `new_empty` would make a constant of whatever lay in memory."""
    return torch.empty(shape, dtype=like.dtype, device=like.device)


class Body(NamedTuple):
    start: Node
    results: list[Node]
    nodes: list[Node]  # its start and what depends on that, in order


def bodies_of(end: Node) -> list[Body]:
    """Those of a branch or a loop. Other calls have none."""
    bodies = []
    for position in BODIES.get(calls.name_of(end), ()):
        name, results = end.args[position : position + 2]
        assert isinstance(name, Node) and isinstance(results, list | tuple)
        found, waiting = {end}, [calls.producer(name)]
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += node.users
        bodies.append(Body(calls.producer(name), list[Any](results), sorted(found - {end})))
    return bodies
