"""Every patch of torch and ExecuTorch. Each lasts only while we trace or lower a model.

Private names come and go, so they are looked up as they are needed, and a missing one is skipped.
"""

from __future__ import annotations

import gc
import operator
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from vkdelegate.backend.guards import Guard, is_model_code
from vkdelegate.pytorch import data_repairs, draw_repairs, shortcuts, signal_repairs, size_repairs

_Function = Callable[..., Any]

_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_SYMBOLIC_NUMBER = "torch.fx.experimental.sym_node.SymNode"
# What stands between `if size == 1` or `torch._check(...)` and the answer.
_GO_BETWEENS = ("torch", "torch.fx.experimental.sym_node", "torch.fx.experimental.symbolic_shapes")
# torch warns of the lists that its own recurrent layers keep.
_OWN_LISTS_OF_WEIGHTS = r"The tensor attributes (\S+\._flat_weights\[\d+\],? )+were assigned"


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


@contextmanager
def less_overhead() -> Iterator[None]:
    """Also makes Python's collector rare: each pass copies the graph, which sets it off."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and _OBJECTS_BETWEEN_COLLECTIONS)
    try:
        with _patched(shortcuts.SHORTCUTS):
            yield
    finally:
        gc.set_threshold(*thresholds)


def _with_states_as_given(layer: _Function) -> _Function:
    def lstm_layer(sequence: Any, first: Any, *options: Any, **named: Any) -> Any:
        output, last = layer(sequence, first, *options, **named)
        return output, tuple(new.reshape(old.shape) for new, old in zip(last, first))

    return lstm_layer


def _without_unrolling(run_layers: _Function) -> _Function:
    """To learn the shapes of a recurrent layer's results, torch loops over all of its steps."""

    def find_shapes(sequence: Any, states: Any, *options: Any) -> Any:
        if not isinstance(sequence, FakeTensor) or get_proxy_mode():  # more than shapes are wanted
            return run_layers(sequence, states, *options)
        *_, bidirectional, batch_first, _ = options
        hidden = states[0][0] if isinstance(states[0], tuple) else states[0]
        steps = sequence.transpose(0, 1) if batch_first else sequence
        output = steps.new_empty(*steps.shape[:2], hidden.shape[-1] * (1 + bidirectional))
        return output.transpose(0, 1) if batch_first else output, states

    return find_shapes


def _with_our_files(files: _Function) -> _Function:
    """Or torch would name one of them as the place of every guard."""
    return cache(lambda: {*files(), __file__, data_repairs.__file__, shortcuts.__file__})


def _with_any_order(memory_format: _Function) -> _Function:
    """ExecuTorch cannot convert the type of a transposed result, as of an inverse or an FFT."""

    def name_or_keep(order: list[int] | None) -> Any:
        with suppress(AssertionError):
            return memory_format(order)
        return torch.preserve_format

    return name_or_keep


_REPAIRS: dict[str, Callable[[_Function], _Function]] = {
    "executorch.exir.passes.dim_order_ops_registry.get_memory_format": _with_any_order,
    **signal_repairs.REPAIRS,
    **size_repairs.REPAIRS,
    "torch._decomp.decompositions._rnn_helper": _without_unrolling,
    "torch.fx.graph._get_qualified_name": draw_repairs.without_keywords,
    "torch._subclasses.FakeTensorMode.dispatch": data_repairs.with_copies_as_views,
    f"{_SYMBOLIC_NUMBER}.guard_bool": data_repairs.with_usual_answers,
    "torch.utils._sympy.reference.OptimizedPythonReferenceAnalysis.sym_sum": (
        data_repairs.with_plain_sums
    ),
    "torch.nn.functional.one_hot": data_repairs.with_counted_classes,
    "torch._library.fake_impl.FakeImplCtx.create_unbacked_symint": data_repairs.with_any_count,
    "executorch.exir.emit._emitter._Emitter._get_sym_ret": data_repairs.with_all_numbers,
    "torch.fx.experimental.symbolic_shapes.uninteresting_files": _with_our_files,
}
_REPAIRS_BEFORE_2_13: dict[str, Callable[[_Function], _Function]] = {
    "torch._decomp.decompositions.one_layer_lstm": _with_states_as_given,
    "torch._meta_registrations.div_rtn": lambda _: operator.floordiv,
}


@contextmanager
def repaired_shapes() -> Iterator[None]:
    """torch holds a recurrent layer to the example's length. 2.11 also gives an LSTM's last states
    a dimension too many, and holds an image to whether a pooling's stride divides the example."""
    shape_rules = _find("torch._subclasses.fake_impls.op_implementations_dict") or {}
    repairs, our_rules = dict(_REPAIRS), dict(draw_repairs.SHAPE_RULES)
    if torch.__version__ < "2.13":
        repairs |= _REPAIRS_BEFORE_2_13
        if rule := shape_rules.get(bincount := torch.ops.aten.bincount.default):
            our_rules[bincount] = data_repairs.with_type_of_sums(rule)
    with (
        _patched(repairs),
        data_repairs.with_whole_batched_nms(),
        patch.dict(shape_rules, our_rules),
        # These checks branch on data. The operators that draw have checks of their own.
        patch.object(torch.distributions.Distribution, "_validate_args", False, create=True),
    ):
        yield


def keeping_whole(overloads: Iterable[Any]) -> AbstractContextManager[object]:
    """Keeps these composite operators from being decomposed in what is traced inside."""
    can_keep = _find("torch._export.utils._is_preservable_cia_op")
    keep = _find("torch._export.utils._special_op_to_preserve_cia")
    override = _find("torch.export.exported_program._override_composite_implicit_decomp")
    if not (can_keep and keep and override):
        return nullcontext()
    context: AbstractContextManager[object] = override(
        dict.fromkeys(filter(can_keep, overloads), keep)
    )
    return context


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
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _OWN_LISTS_OF_WEIGHTS)
            yield
    finally:
        for attributes, known in before:
            for name in attributes.keys() - known:
                del attributes[name]
