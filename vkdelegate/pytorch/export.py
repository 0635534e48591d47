"""From a model to a .pte in one call."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from vkdelegate.backend import guards
from vkdelegate.backend.input_sizes import InputSizes
from vkdelegate.backend.native.choices import Native, NativeSizes
from vkdelegate.backend.squeezing import squeeze_guards
from vkdelegate.errors import Error, ExportError, only_our_errors
from vkdelegate.format import attachments
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.partitioner.inlining import note_modules
from vkdelegate.partitioner.kept_modules import mark_kept_modules
from vkdelegate.partitioner.partitioner import MAX_TURNS, UNCHECKED_SIZES
from vkdelegate.partitioner.state import StateSurvey
from vkdelegate.pytorch import branches, compat, planning, refusals, runnable
from vkdelegate.pytorch.compat_flow import tracing_bodies
from vkdelegate.pytorch.compat_packing import keeping_sequences_padded

_CALLER = 3  # frames up from `export`, past its decorator


@only_our_errors("exporting the model")
def export(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
    inputs: Any = None,
    path: str | os.PathLike[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    strict: bool = False,
    precision: str = "fp32",
    quantize: str | None = None,
    keep_fp32: Iterable[str | type[torch.nn.Module]] = (),
    float64: str = "auto",
    allow: Iterable[Any] | None = None,
    block: Iterable[Any] = (),
    external_weights: bool = False,
    native: Native = False,
    native_sizes: NativeSizes = None,
    files: Mapping[str, bytes] | None = None,
    max_turns: int = MAX_TURNS,
    **unknown: Any,
) -> bytes | None:
    """Exports a model for Vulkan. Writes the .pte to `path`, or returns it if there is none.

    Args:
        model: A module, an `ExportedProgram`, or a dict of those programs by method name.
        inputs: For a module, its example arguments: a tuple, or one tensor.
        path: The file appears whole or not at all.
        kwargs, dynamic_shapes, strict: As for `torch.export.export`.
        precision, quantize, keep_fp32, float64, allow, block, max_turns:
            As for `VulkanPartitioner`.
        native, native_sizes: The same. With native=True, the file runs without Python.
        external_weights: Puts the weights beside `path`, in a file with the suffix .ptd.
        files: What else the .pte carries, by name, such as a tokenizer. See `Model.files`.
    """
    if unknown:
        raise ExportError(f"Unknown option {next(iter(unknown))!r}. See help(vkdelegate.export).")
    if isinstance(inputs, str | os.PathLike) and path is None:
        inputs, path = None, inputs
    target = check_path(path, external_weights)
    packed = None if files is None else attachments.pack(files)
    partitioner = VulkanPartitioner(
        precision=precision,
        quantize=quantize,
        keep_fp32=keep_fp32,
        float64=float64,
        allow=allow,
        block=block,
        external_weights=target.stem if target and external_weights else None,
        native=native,
        native_sizes=native_sizes,
        max_turns=max_turns,
    )
    if isinstance(model, torch.nn.Module):
        methods = {"forward": trace(model, inputs, kwargs, dynamic_shapes, strict)}
    elif inputs is None and kwargs is None and dynamic_shapes is None:
        methods = _methods(model)
    else:
        _methods(model)
        raise ExportError(
            "An ExportedProgram is already traced. Leave out inputs, kwargs and dynamic_shapes."
        )
    # Autograd would forbid writing a buffer that came from a parameter.
    with (
        torch.no_grad(),
        warnings.catch_warnings(),
        compat.leaving_nothing_cached(methods.values()),
    ):
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's, to itself
        warnings.filterwarnings("ignore", UNCHECKED_SIZES)  # `_lower` sees to those
        program, is_training = _lower(methods, partitioner, packed)
    if partitioner.report.refused and allow is None and not block:
        warnings.warn(
            (f"{runnable.CALL_EVAL} " if is_training else "")
            + "Part of the model stays on the CPU, so running it needs ExecuTorch's runtime.\n"
            + partitioner.report.describe_refusals(),
            stacklevel=_CALLER,
        )
    elif any(map(runnable.drops_out, methods.values())):
        warnings.warn(f"{runnable.CALL_EVAL} Its dropout is random.", stacklevel=_CALLER)
    if rounded := partitioner.report.describe_rounding():
        warnings.warn(rounded, stacklevel=_CALLER)
    if kept := partitioner.report.describe_float32():
        warnings.warn(kept, stacklevel=_CALLER)
    if target is None:
        return bytes(program.buffer)
    _save(program, target)
    return None


def check_path(path: Any, external_weights: bool) -> Path | None:
    """Fails before the slow part does."""
    if path is None:
        if external_weights:
            raise ExportError("external_weights writes a second file, so it needs a path.")
        return None
    if not isinstance(path, str | os.PathLike):
        raise ExportError(f"path must name a file, but is a {type(path).__name__}.")
    try:
        target = Path(os.fsdecode(path))
        with suppress(FileNotFoundError):
            target.stat()  # objects to a name that no file can have
    except (OSError, ValueError) as error:
        raise ExportError(f"Cannot write {path}: {getattr(error, 'strerror', error)}.") from error
    if target.is_dir() or (external_weights and target.suffix == ".ptd"):
        raise ExportError(f"Cannot write the program to {target}. Name a file such as model.pte.")
    if not target.parent.is_dir():
        raise ExportError(f"Cannot write {target}: its folder does not exist. Create it first.")
    return target


def _methods(model: Any) -> dict[str, ExportedProgram]:
    methods = dict(model) if isinstance(model, Mapping) else {"forward": model}
    if not methods or not all(
        isinstance(name, str) and isinstance(program, ExportedProgram)
        for name, program in methods.items()
    ):
        raise ExportError(
            "The model must be a torch.nn.Module, an ExportedProgram, or a dict from method names "
            "to ExportedPrograms."
        )
    return methods


@compat.less_overhead()
@compat.repaired_shapes()
def trace(
    model: torch.nn.Module, inputs: Any, kwargs: Any, dynamic_shapes: Any, strict: bool
) -> ExportedProgram:
    if inputs is None and kwargs is None:
        raise ExportError("Exporting a module needs example inputs. Pass () if it takes none.")
    if isinstance(inputs, Mapping) and kwargs is None:
        inputs, kwargs = None, inputs
    args = (
        () if inputs is None else tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    )
    if not isinstance(kwargs, Mapping | None):
        raise ExportError(f"kwargs must be a dict, but is a {type(kwargs).__name__}.")
    kwargs = dict(kwargs or {})
    seen: set[int] = set()

    def plain(given: Any) -> Any:
        # torch.export would bake in an example's layout, and take one tensor given twice for a
        # promise that those two arguments are always the same.
        if isinstance(given, np.ndarray):
            return torch.from_numpy(np.array(given, order="C"))
        if isinstance(given, torch.Tensor):
            if id(given) in seen or given.is_conj() or not given.is_contiguous():
                return given.detach().clone(memory_format=torch.contiguous_format)
            seen.add(id(given))
        return given

    try:
        # A collection knows its tensors by identity, so it is read before any is replaced.
        if isinstance(dynamic_shapes, torch.export.ShapesCollection):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
        args, kwargs = pytree.tree_map(plain, (args, kwargs))
        with (
            compat.leaving_no_attributes(model),
            compat.watching_branches() as asked,
            tracing_bodies(model),
            keeping_sequences_padded(),
        ):
            program = torch.export.export(
                model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=strict
            )
    except Exception as error:
        raise refusals.untraceable(error) from error
    is_watched = asked is not None and not strict  # dynamo reads the code, and does not run it
    questions = asked if asked is not None and is_watched else branches.suspects(program)
    guards.remember(program, branches.settle(model, (args, kwargs), program, questions), is_watched)
    note_modules(program, model.named_modules(remove_duplicate=False))
    mark_kept_modules(program, model.named_modules(remove_duplicate=False))
    return program


@compat.less_overhead()
@compat.repaired_shapes()
def _lower(
    methods: dict[str, ExportedProgram], partitioner: VulkanPartitioner, packed_files: bytes | None
) -> tuple[Any, bool]:
    """ExecuTorch's program, and whether it has calls that only training makes."""
    # The IR checks reject operators outside Core ATen that the GPU runs well.
    checks = EdgeCompileConfig(_check_ir_validity=False)
    try:
        edge = to_edge_transform_and_lower(
            methods, partitioner=[partitioner], compile_config=checks
        )
        _check_state(methods, partitioner._state)
        is_training = False
        for name in methods:
            program = edge.exported_program(name)
            runnable.check_kernels(program, partitioner.report, partitioner._selects)
            is_training |= any(map(runnable.is_for_training, runnable.cpu_calls(program)))
            _keep_sizes_without_a_delegate(edge, name)
        if packed_files is not None:
            edge._named_data_store.add_named_data(attachments.key(packed_files), packed_files)
        return planning.to_executorch(edge, bool(partitioner.report.refused)), is_training
    except (Error, Warning):
        raise
    except Exception as error:
        raise refusals.unlowerable(error, partitioner.report) from error


def _check_state(methods: dict[str, ExportedProgram], state: StateSurvey) -> None:
    if state.apart_on_cpu:
        raise ExportError(
            f"The buffer {min(state.apart_on_cpu)!r} would stay on the CPU in several methods, "
            "which could not share it there. Read and write it with operators that the GPU runs."
        )
    runnable.check_shared_memory(methods.values(), state.changed)


def _keep_sizes_without_a_delegate(edge: Any, method: str) -> None:
    program = edge.exported_program(method)
    if not get_lowered_submodules(program.graph_module):
        squeezes = squeeze_guards(program.graph, lambda node, user: False)
        InputSizes.of(program, squeezes).store(method, edge._named_data_store)


def _save(program: Any, target: Path) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix=".vkdelegate-", dir=target.parent) as folder:
            program.write_tensor_data_to_file(folder)
            files = [*Path(folder).iterdir(), Path(folder, target.name)]  # the program comes last
            with files[-1].open("wb") as stream:
                program.write_to_file(stream)
            for file in files:
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
            for file in files:
                file.replace(target.with_name(file.name))
    except OSError as error:
        raise ExportError(f"Cannot write {target}: {error.strerror or error}.") from error
