"""Calls in which an input that is written shares memory with another input."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from vkdelegate.pytorch.dynamo.weights import span

_Run = Callable[..., Any]
_Groups = tuple[tuple[int, ...], ...]  # positions of inputs


class Overlaps:
    """Runs `apart`, which takes the inputs to be separate, unless they are not.

    Then the graph is compiled again, by `backend`, with each group of inputs that overlap as views
    of one input. Dynamo does that, and so makes offsets and sizes that vary symbolic.
    """

    def __init__(
        self, graph: fx.GraphModule, written: Collection[int], apart: _Run, backend: _Run | None
    ) -> None:
        self._graph, self._written, self._apart, self._backend = graph, written, apart, backend
        self._merged: dict[_Groups, _Run] = {}

    def __call__(self, *args: Any) -> Any:
        overlapping = _overlapping(args, self._written)
        if not overlapping:
            return self._apart(*args)
        # The vector is a whole storage, so it also overlaps the other inputs in that.
        groups = tuple(sorted({_in_storage_of(args, group[0]) for group in overlapping}))
        viewable = all(_are_views([args[at] for at in group]) for group in overlapping + groups)
        if self._backend is None or not viewable:
            warnings.warn(
                "A compiled graph writes to an input that overlaps another in a way that cannot be "
                "traced, so PyTorch runs it on the CPU. Clone one of them to use the GPU.",
                stacklevel=2,
            )
            return self._graph(*args)
        if groups not in self._merged:
            merged = _merge(self._graph, groups, len(args))
            self._merged[groups] = torch.compile(merged.forward, backend=self._backend)
        inputs, memories = list(args), []
        for group in groups:
            memory, layouts = _as_views([args[at] for at in group])
            memories.append(memory)
            for at, layout in zip(group, layouts):
                inputs[at] = layout
        return self._merged[groups](*memories, *inputs)


def _overlapping(args: Sequence[Any], written: Collection[int]) -> _Groups:
    starts = sorted((x.data_ptr(), at) for at, x in enumerate(args) if _has_memory(x))
    groups: list[list[int]] = []
    end = 0
    for start, at in starts:
        if start >= end:
            groups.append([])
        groups[-1].append(at)
        end = max(end, start + span(args[at]))
    return tuple(
        tuple(group) for group in groups if len(group) > 1 and any(at in written for at in group)
    )


def _in_storage_of(args: Sequence[Any], position: int) -> tuple[int, ...]:
    storage = args[position].untyped_storage()
    return tuple(
        at for at, x in enumerate(args) if _has_memory(x) and x.untyped_storage() is storage
    )


def _has_memory(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and not is_traceable_wrapper_subclass(value)
    return is_plain and value.numel() > 0


def _are_views(tensors: list[torch.Tensor]) -> bool:
    """Whether `as_strided` can make them all from one."""
    kinds = {(x.untyped_storage(), x.dtype) for x in tensors}
    return len(kinds) == 1 and not any(x.is_conj() or x.is_neg() for x in tensors)


def _as_views(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, list[Any]]:
    """Their storage as a vector, and the arguments of `as_strided` for each."""
    first = tensors[0]
    count = first.untyped_storage().nbytes() // first.element_size()
    layouts = [(tuple(x.shape), x.stride(), x.storage_offset()) for x in tensors]
    return first.as_strided((count,), (1,), 0).detach(), layouts


def _merge(module: fx.GraphModule, groups: _Groups, count: int) -> fx.GraphModule:
    """Takes a vector for each group, then the inputs, with layouts in place of groups' members."""
    graph = fx.Graph()
    memories = [graph.placeholder(f"memory{n}") for n in range(len(groups))]
    inputs = [graph.placeholder(f"input{n}") for n in range(count)]
    for memory, group in zip(memories, groups):
        for at in group:
            inputs[at] = graph.call_function(_view, (memory, inputs[at]))
    copies = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
    graph.output(graph.graph_copy(module.graph, copies))
    return fx.GraphModule(module, graph)


def _view(memory: torch.Tensor, layout: Any) -> torch.Tensor:
    return memory.as_strided(*layout)
