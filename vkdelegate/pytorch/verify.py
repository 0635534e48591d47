"""Runs a model in eager PyTorch and on the GPU, and says where they part."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from vkdelegate.api.comparison import default_tolerance, difference
from vkdelegate.api.inspector import Inspector
from vkdelegate.api.model import Model, load
from vkdelegate.api.signature import Signature
from vkdelegate.compiler.nesting import draws, nest
from vkdelegate.errors import (
    ExportError,
    FormatError,
    InputError,
    UnsupportedError,
    only_our_errors,
)
from vkdelegate.format.graph import Graph
from vkdelegate.pytorch.export import export
from vkdelegate.pytorch.reference import Reference, without_draws

_Call = tuple[Graph, list[Any]]  # of a delegate, with its inputs
_DRAWS = "The model draws random numbers, so only its exported operators"


@dataclass(frozen=True)
class Verification:
    """True if the results agree. `print` it for the finding."""

    error: float  # the largest in any result, as a share of that result's largest magnitude
    tolerance: float
    cause: str | None = None  # "diverges" or "overflows", if one call is to blame
    layer: str | None = None  # the path of the module that made that call
    source: str | None = None  # its file and line
    op: str | None = None
    detail: str = ""

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "agrees with" if self.ok else "differs from"
        figures = f"the error is {self.error:.2g}, and the tolerance {self.tolerance:g}"
        return f"The GPU {verdict} PyTorch: {figures}.\n{self.detail}".rstrip()


@only_our_errors("verifying the model")
def verify(
    model: torch.nn.Module | ExportedProgram,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    device: int | str | None = None,
    **options: Any,
) -> Verification:
    """Exports a model, runs it once, and names the first layer that diverges or overflows fp16.

    Args:
        model: A module or an `ExportedProgram`. Its buffers are left as they are.
        inputs, kwargs: The arguments. By default, an `ExportedProgram`'s own examples.
        tolerance: As a share of each result's largest magnitude. By default 1e-4, or 2e-2 with
            float16 and 5e-2 with bfloat16 or precision="fast". Integers must be equal.
        device: As for `load`.
        options: As for `export`, such as `precision` and `keep_fp32`.
    """
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise InputError(f"tolerance must be a number of 0 or more, not {tolerance!r}.")
    if "path" in options:
        raise ExportError("verify writes no file. Leave out path, and call export for that.")
    if isinstance(model, torch.nn.Module):
        data = export(model, inputs, kwargs=kwargs, **options)
    elif isinstance(model, ExportedProgram):
        if inputs is None and kwargs is None:
            inputs, kwargs = _examples(model)
        data = export(model, **options)
    else:
        raise ExportError("verify takes a torch.nn.Module or an ExportedProgram.")
    if isinstance(inputs, Mapping) and kwargs is None:
        inputs, kwargs = None, inputs
    args = () if inputs is None else inputs if isinstance(inputs, tuple | list) else (inputs,)
    with load(data or b"", device=device) as loaded:
        return compare(model, loaded, tuple(args), dict(kwargs or {}), tolerance)


def verify_file(
    path: str,
    read_inputs: Callable[[Signature], Sequence[Any]] | None,
    device: str | None,
    tolerance: float | None,
    **options: Any,
) -> Verification:
    """`verify` for a .pt2 file."""
    program = read_program(path)
    if read_inputs is None:
        return verify(program, tolerance=tolerance, device=device, **options)
    with load(export(program, **options) or b"", device=device) as loaded:
        signature = Inspector(loaded).signature
        leaves = [
            _as_torch(spec.convert(value), getattr(spec, "dtype", ""))
            for spec, value in zip(signature.inputs, read_inputs(signature))
        ]
        args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
        return compare(program, loaded, args, kwargs, tolerance)


def read_program(path: str) -> ExportedProgram:
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is no .pt2 archive")
            file.seek(0)
            return torch.export.load(file)
    except Exception as error:
        cause = getattr(error, "strerror", None) or error
        raise FormatError(
            f"Cannot read {path}: {cause}. Give a file that torch.export.save wrote."
        ) from error


def _examples(program: ExportedProgram) -> Any:
    if program.example_inputs is None:
        raise InputError("The program holds no example inputs. Give it some.")
    return program.example_inputs


def _as_torch(value: Any, dtype: str = "") -> Any:
    """A copy, since the model may change its inputs."""
    if isinstance(value, np.ndarray):
        tensor = torch.from_numpy(np.array(value, order="C"))
        return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def compare(
    model: torch.nn.Module | ExportedProgram,
    loaded: Model,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tolerance: float | None,
) -> Verification:
    from vkdelegate.pytorch.culprit import as_numpy  # these need a Vulkan loader
    from vkdelegate.runtime.recording import Overflow

    inspector = Inspector(loaded)
    actual = []
    with inspector.watching() as calls, suppress(Overflow):
        actual = inspector.run(
            inspector.signature.bind(*pytree.tree_map(_as_torch, (args, kwargs)))
        )
    calls = [call for call in calls if call.delegate.graph.checks_inputs]  # the others are parts
    graphs = [(nest(call.delegate.graph), call.inputs) for call in calls]
    if tolerance is None:
        tolerance = default_tolerance(call.delegate.graph for call in calls)
    if any(draws(node) for graph, _ in graphs for node in graph.nodes):
        return _compare_with_equal_draws(loaded, graphs, tolerance)
    expected = pytree.tree_leaves(_run_eagerly(model, *pytree.tree_map(_as_torch, (args, kwargs))))
    errors = [difference(as_numpy(ours), as_numpy(its)) for ours, its in zip(actual, expected)]
    error = max(errors, default=0.0) if len(actual) == len(expected) else math.inf
    result = Verification(error, tolerance)
    try:
        return result if result.ok else _explain(result, loaded, graphs)
    except UnsupportedError as reason:
        return replace(result, detail=f"The layer cannot be found: {reason}.")


def _compare_with_equal_draws(loaded: Model, calls: list[_Call], tolerance: float) -> Verification:
    from vkdelegate.pytorch.culprit import prefix_error

    loaded.reset_state()
    weights = Inspector(loaded).weights
    try:
        calls = [without_draws(graph, weights.named_data, inputs) for graph, inputs in calls]
    except UnsupportedError as reason:
        raise UnsupportedError(f"{_DRAWS} could be compared, but {reason}.") from reason
    errors = [
        prefix_error(
            graph, weights, Reference(graph, weights.named_data, inputs), inputs, len(graph.nodes)
        )
        for graph, inputs in calls
    ]
    result = Verification(max(errors), tolerance)
    if not result.ok:
        return _explain(result, loaded, calls)
    return replace(result, detail=f"{_DRAWS} were compared, with the same numbers on both sides.")


def _run_eagerly(model: torch.nn.Module | ExportedProgram, args: Any, kwargs: Any) -> Any:
    module = model.module() if isinstance(model, ExportedProgram) else model
    saved = [
        (owner, name, buffer, buffer.clone())
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    with torch.no_grad():
        try:
            return pytree.tree_map(_as_torch, module(*args, **kwargs))
        except Exception as error:
            raise InputError(f"The model fails on these inputs in PyTorch: {error}") from error
        finally:
            for owner, name, buffer, contents in saved:
                setattr(owner, name, buffer)
                if not torch.equal(buffer, contents):
                    buffer.copy_(contents)


def _explain(result: Verification, loaded: Model, calls: list[_Call]) -> Verification:
    from vkdelegate.pytorch.culprit import find_culprit

    loaded.reset_state()
    weights = Inspector(loaded).weights
    for graph, inputs in calls:
        reference = Reference(graph, weights.named_data, inputs)
        if found := find_culprit(graph, weights, reference, inputs, result.tolerance):
            break
    else:
        return replace(
            result,
            detail="Every GPU layer agrees with PyTorch's own operators. The difference comes from "
            "weights rounded to float16, from the CPU's part, or from tracing: is the model in "
            "eval mode?",
        )
    node = found.node
    place = f"{f'layer {node.layer!r}' if node.layer else 'the top module'} ({node.op}"
    place += f" at {node.source})" if node.source else ")"
    if found.peak is None:
        cause, detail = "diverges", f"It first diverges in {place}, by {found.error:.2g}."
    else:
        cause = "overflows"
        detail = (
            f"It first overflows float16 in {place}, where values reach {found.peak:.3g}. "
            "Add that module, and any product that reads its result, to keep_fp32."
        )
    return replace(
        result, cause=cause, layer=node.layer, source=node.source, op=node.op, detail=detail
    )
