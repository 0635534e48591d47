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
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from importlib import metadata
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import sympy
import torch
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.torch_version import TorchVersion

from vkdelegate.backend.guards import Guard, is_model_code
from vkdelegate.backend.symbols import SYMBOLIC, depends_on_data
from vkdelegate.pytorch import data_repairs, draw_repairs, signal_repairs, size_repairs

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


def _with_one_reading(populate: _Function) -> _Function:
    """A signature builds its maps anew each time, and torch reads them for every parameter."""

    def populate_quickly(notes: Any, module: Any, signature: Any) -> Any:
        maps = SimpleNamespace(
            inputs_to_parameters=signature.inputs_to_parameters,
            inputs_to_buffers=signature.inputs_to_buffers,
        )
        return populate(notes, module, maps)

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


def _sharing_history(initialize: _Function) -> _Function:
    """Each pass notes where a node came from, with a deep copy of all the earlier notes."""

    def initialize_quickly(source: Any, node: Any, *options: Any, **named: Any) -> None:
        bare = node and SimpleNamespace(
            name=node.name, target=node.target, graph=node.graph, meta={}
        )
        initialize(source, bare, *options, **named)
        source.from_node = list(node.meta.get("from_node", ())) if node else []

    return initialize_quickly


def _unless_decomposed(decompose: _Function) -> _Function:
    """ExecuTorch traces twice more what the partitioner has just decomposed, to the same effect."""
    results: WeakKeyDictionary[ExportedProgram, list[Any]] = WeakKeyDictionary()

    def calls(program: ExportedProgram) -> list[Any]:
        return [(node, node.target, node.args, node.kwargs) for node in program.graph.nodes]

    def decompose_if_needed(program: ExportedProgram, table: Any = None, **named: Any) -> Any:
        is_plain = table is not None and not named and not any(program.graph_module.children())
        if is_plain and results.get(program) == calls(program):
            # Reading a size is in the table, but decomposes to itself.
            targets = {node.target for node in program.graph.nodes} - {torch.ops.aten.sym_size.int}
            if not any(target in table for target in targets):
                return program
        result = decompose(program, table, **named)
        results[result] = calls(result)
        return result

    return decompose_if_needed


def _outline(value: Any) -> tuple[Any, ...]:
    """All of an argument that a result's shape can depend on. A real tensor has no such outline."""
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    if isinstance(value, SYMBOLIC):
        return type(value), value.node.shape_env, value.node.expr
    if not isinstance(value, torch.Tensor):
        return type(value), value
    if getattr(value, "constant", value) is not None or value.layout is not torch.strided:
        raise LookupError
    kind = value.dtype, value.device, value.requires_grad, value.is_conj(), value.is_neg()
    place = _outline((value.shape, value.stride(), value.storage_offset()))
    return vars(value)["fake_mode"], kind, place


def _recalled(results: dict[Hashable, Any], call: Any, compute: Callable[[], Any]) -> Any:
    """The fake tensors that an earlier call with the same outline gave."""
    try:
        key = _outline(call)
        if key in results:
            return results[key]
    except (LookupError, TypeError):
        return compute()
    result = compute()
    with suppress(LookupError):
        _outline(result)
        results[key] = result
    return result


def _has_sizes_from_data(module: torch.nn.Module) -> bool:
    """torch remembers those on the tensor that they came from, so no two nodes may share one."""
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    return any(depends_on_data(node.meta.get("val")) for each in graphs for node in each.nodes)


def _with_known_shapes(run_pass: _Function) -> _Function:
    """Eight passes each work out every call's result anew, which is slow with symbolic sizes."""
    results: dict[Hashable, Any] = {}

    def call(_: Interpreter, target: Any, args: Any, kwargs: Any) -> Any:
        schema, compute = getattr(target, "_schema", None), partial(target, *args, **kwargs)
        if schema is None or any(each.alias_info for each in schema.arguments):
            return compute()
        return _recalled(results, (target, args, tuple(kwargs.items())), compute)

    def run_quickly(graph_pass: Any, module: GraphModule) -> Any:
        if _has_sizes_from_data(module):
            return run_pass(graph_pass, module)
        with patch.object(Interpreter, "call_function", call):
            return run_pass(graph_pass, module)

    return run_quickly


def _with_known_results(run_delegate: _Function) -> _Function:
    """Each later pass runs a delegate's whole graph again, to learn the shapes of its results."""
    results: dict[Hashable, Any] = {}

    def run_once(delegate: Any, *args: Any) -> Any:
        compute = partial(run_delegate, delegate, *args)
        if _has_sizes_from_data(delegate.original_module.graph_module):
            return compute()
        return _recalled(results, (delegate, args), compute)

    return run_once


_SHORTCUTS_BEFORE_EXECUTORCH_1_6: dict[str, Callable[[_Function], _Function]] = {
    "torch.fx.traceback.NodeSource.__init__": _sharing_history,
    "torch.export.ExportedProgram.run_decompositions": _unless_decomposed,
    "torch._export.pass_base._ExportPassBaseDeprecatedDoNotUse.call": _with_known_shapes,
    "executorch.exir.pass_base._ExportPassBase.call": _with_known_shapes,
    "torch._higher_order_ops.executorch_call_delegate.call_delegate_cpu": _with_known_results,
}
_SHORTCUTS: dict[str, Callable[[_Function], _Function]] = {
    "torch._export.utils._materialize_cpp_cia_ops": cache,  # lists every operator, again and again
    "torch.export._trace._populate_param_buffer_metadata_to_new_gm": _with_one_reading,
    "torch.export.exported_program._populate_param_buffer_metadata_to_new_gm": _with_one_reading,
    "torch.export._unlift._assign_attr": _at_the_owner,
}
if TorchVersion(metadata.version("executorch")) < "1.6":
    _SHORTCUTS |= _SHORTCUTS_BEFORE_EXECUTORCH_1_6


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
    return cache(lambda: {*files(), __file__, data_repairs.__file__})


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
    repairs = _REPAIRS | (_REPAIRS_BEFORE_2_13 if torch.__version__ < "2.13" else {})
    shape_rules = _find("torch._subclasses.fake_impls.op_implementations_dict") or {}
    with (
        _patched(repairs),
        data_repairs.with_whole_batched_nms(),
        patch.dict(shape_rules, draw_repairs.SHAPE_RULES),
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
