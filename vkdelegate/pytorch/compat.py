"""Every patch of torch and ExecuTorch. Each lasts only while we trace or lower a model.

Private names come and go, so they are looked up as they are needed, and a missing one is skipped.
"""

from __future__ import annotations

import gc
import operator
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.export import ExportedProgram

from vkdelegate.backend.guards import Guard, is_model_code

_Function = Callable[..., Any]

_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_SYMBOLIC_NUMBER = "torch.fx.experimental.sym_node.SymNode"
# What stands between `if size == 1` or `torch._check(...)` and the answer.
_GO_BETWEENS = ("torch", "torch.fx.experimental.sym_node", "torch.fx.experimental.symbolic_shapes")


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return None


@contextmanager
def _patched(wrappers: Mapping[str, Callable[[_Function], _Function]]) -> Iterator[bool]:
    """Replaces each function with what its wrapper makes of it. Yields whether all were there."""
    with ExitStack() as stack:
        originals = {name: _find(name) for name in wrappers}
        for name, original in originals.items():
            if original is not None:
                stack.enter_context(patch(name, wrappers[name](original)))
        yield None not in originals.values()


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


_SHORTCUTS: dict[str, Callable[[_Function], _Function]] = {
    "torch._export.utils._materialize_cpp_cia_ops": cache,  # lists every operator, again and again
    "torch.export._trace._populate_param_buffer_metadata_to_new_gm": _with_one_reading,
    "torch.export.exported_program._populate_param_buffer_metadata_to_new_gm": _with_one_reading,
    "torch.export._unlift._assign_attr": _at_the_owner,
}


@contextmanager
def less_overhead() -> Iterator[None]:
    """Also makes Python's collector rare: each pass copies the graph, which sets it off."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and _OBJECTS_BETWEEN_COLLECTIONS)
    try:
        with _patched(_SHORTCUTS):
            yield
    finally:
        gc.set_threshold(*thresholds)


def _with_states_as_given(layer: _Function) -> _Function:
    def lstm_layer(sequence: Any, first: Any, *options: Any, **named: Any) -> Any:
        output, last = layer(sequence, first, *options, **named)
        return output, tuple(new.reshape(old.shape) for new, old in zip(last, first))

    return lstm_layer


_REPAIRS_BEFORE_2_13: dict[str, Callable[[_Function], _Function]] = {
    "torch._decomp.decompositions.one_layer_lstm": _with_states_as_given,
    "torch._meta_registrations.div_rtn": lambda _: operator.floordiv,
}


@contextmanager
def repaired_shapes() -> Iterator[None]:
    """torch 2.11 gives an LSTM's last states a dimension too many. It also asks whether a pooling's
    stride divides the image, and then holds a dynamic size to the example's answer."""
    with _patched(_REPAIRS_BEFORE_2_13 if torch.__version__ < "2.13" else {}):
        yield


def _with_this_file(files: _Function) -> _Function:
    return cache(lambda: {*files(), __file__})


@contextmanager
def watching_branches() -> Iterator[list[Guard] | None]:
    """Collects what the model's own code asks of sizes, as the conditions that held.

    Yields None under a torch that cannot be watched.
    """
    branches: list[Guard] = []

    def watch(decide: _Function) -> _Function:
        def decide_and_note(number: Any, *place: Any) -> Any:
            question, frame = number.expr, sys._getframe(1)
            answer = decide(number, *place)
            while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
                frame = frame.f_back
            filename = frame.f_code.co_filename
            if filename != __file__ and is_model_code(filename):
                source = f"{os.path.basename(filename)}:{frame.f_lineno}"
                branches.append((question if answer else sympy.Not(question), source))
            return answer

        return decide_and_note

    wrappers = {
        f"{_SYMBOLIC_NUMBER}.guard_bool": watch,
        f"{_SYMBOLIC_NUMBER}.expect_true": watch,
        # Or torch would name this file as the place of every guard.
        "torch.fx.experimental.symbolic_shapes.uninteresting_files": _with_this_file,
    }
    with _patched(wrappers) as is_watched:
        yield branches if is_watched else None


@contextmanager
def leaving_nothing_cached(programs: Iterable[ExportedProgram]) -> Iterator[None]:
    """Caches without a limit would keep every lowered model alive, with its weights."""
    try:
        yield
    finally:
        if clear := _find("executorch.exir.backend.utils.is_same_node.cache_clear"):
            clear()
        values = [node.meta.get("val") for each in programs for node in each.graph.nodes]
        modes = {getattr(value, "fake_mode", None) for value in values}
        caches = [getattr(mode.shape_env, "fake_tensor_cache", {}) for mode in modes if mode]
        for results in (*caches, _find("torch._subclasses.FakeTensorMode.cache") or {}):
            for entry in list(results):  # the others hold only shapes, and speed up the next export
                if any(isinstance(part, torch.nn.Module) for part in getattr(entry, "key", ())):
                    del results[entry]


@contextmanager
def leaving_no_attributes(model: torch.nn.Module) -> Iterator[None]:
    """torch restores the attributes that a trace changes, but leaves new ones, as fake tensors."""
    before = [(vars(module), set(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for attributes, known in before:
            for name in attributes.keys() - known:
                del attributes[name]
