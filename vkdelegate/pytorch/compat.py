"""Every patch of torch and ExecuTorch. Each lasts only while we trace or lower a model."""

from __future__ import annotations

import gc
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import _meta_registrations
from torch._decomp import decompositions
from torch._export import utils
from torch.export import _trace, _unlift, exported_program

_Function = Callable[..., Any]

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def _with_one_reading(populate: _Function) -> _Function:
    """A signature builds its maps anew each time, and torch reads them for every parameter."""

    def populate_quickly(metadata: Any, module: Any, signature: Any) -> Any:
        maps = SimpleNamespace(
            inputs_to_parameters=signature.inputs_to_parameters,
            inputs_to_buffers=signature.inputs_to_buffers,
        )
        return populate(metadata, module, maps)

    return populate_quickly


def _at_the_owner(assign: _Function) -> _Function:
    """At each step of a weight's path, torch tries a regular expression on every sibling."""

    def assign_quickly(value: Any, owner: Any, target: str, *options: Any, **named: Any) -> Any:
        *path, name = target.split(".")
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, torch.nn.Module())
            owner = getattr(owner, step)
        return assign(value, owner, name, *options, **named)

    return assign_quickly


_SHORTCUTS: list[tuple[Any, str, Callable[[_Function], _Function]]] = [
    (utils, "_materialize_cpp_cia_ops", cache),  # lists every operator, for each namespace
    (_trace, "_populate_param_buffer_metadata_to_new_gm", _with_one_reading),
    (exported_program, "_populate_param_buffer_metadata_to_new_gm", _with_one_reading),
    (_unlift, "_assign_attr", _at_the_owner),
]


@contextmanager
def less_overhead() -> Iterator[None]:
    """Also makes Python's collector rare: each pass copies the graph, which sets it off."""
    with ExitStack() as stack:
        thresholds = gc.get_threshold()
        gc.set_threshold(thresholds[0] and _OBJECTS_BETWEEN_COLLECTIONS)
        stack.callback(gc.set_threshold, *thresholds)
        for module, name, shorten in _SHORTCUTS:
            if hasattr(module, name):  # torch's private names come and go
                stack.enter_context(patch.object(module, name, shorten(getattr(module, name))))
        yield


_one_layer_lstm: Any = decompositions.one_layer_lstm


@contextmanager
def repaired_shapes() -> Iterator[None]:
    """torch 2.11 gives an LSTM's last states a dimension too many. It also asks whether a pooling's
    stride divides the image, and then holds a dynamic size to the example's answer."""
    with (
        patch.object(decompositions, "one_layer_lstm", _lstm_layer),
        patch.object(_meta_registrations, "div_rtn", operator.floordiv, create=True),
    ):
        yield


def _lstm_layer(sequence: Any, first: Any, *options: Any, **named: Any) -> Any:
    output, last = _one_layer_lstm(sequence, first, *options, **named)
    return output, tuple(new.reshape(old.shape) for new, old in zip(last, first))
