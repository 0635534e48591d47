"""Writes a file that appears only once it has been seen to agree with PyTorch."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vkdelegate.api.comparison import default_tolerance
from vkdelegate.api.model import Model, open_model
from vkdelegate.api.model_file import ModelFile
from vkdelegate.errors import DeviceError, Error, ExportError
from vkdelegate.pytorch.export import export
from vkdelegate.pytorch.verify import compare, read_program

# A whole trained model gathers more rounding than the layers that `verify` is made for.
_LEEWAY = 4
_QUANTIZED_TOLERANCE = 0.75  # it tells broken from coarse, and no more


@dataclass(frozen=True)
class Job:
    """A model that is ready to be exported."""

    task: str | None
    write: Callable[[Path], object]
    # How far a loaded file is from PyTorch, as a share of a result's largest magnitude.
    measure: Callable[[Model], float] | None
    is_quantized: bool


@dataclass(frozen=True)
class Check:
    device: int | str | None = None
    tolerance: float | None = None


@dataclass(frozen=True)
class Finding:
    device: str
    error: float
    tolerance: float


def program_job(path: str, **options: Any) -> Job:
    """For a .pt2 file, which is checked on its example inputs."""
    program = read_program(path)
    args, kwargs = program.example_inputs or ((), {})

    def measure(loaded: Model) -> float:
        return compare(program, loaded, args, kwargs, tolerance=float("inf")).error

    return Job(
        task=None,
        write=lambda target: export(program, path=target, **options),
        measure=None if program.example_inputs is None else measure,
        is_quantized=bool(options.get("quantize")),
    )


def write_checked(
    job: Job, target: Path, check: Check | None, announce: Callable[[str], object]
) -> Finding | None:
    """Whatever fails, an older file at `target` stays as it was."""
    try:
        with tempfile.TemporaryDirectory(prefix=".vkdelegate-", dir=target.parent) as folder:
            announce("Exporting")
            job.write(draft := Path(folder, target.name))
            finding = None if check is None else _checked(job, draft, check, announce)
            draft.replace(target)
    except OSError as error:
        raise ExportError(f"Cannot write {target}: {error.strerror or error}.") from error
    return finding


def _checked(
    job: Job, path: Path, check: Check, announce: Callable[[str], object]
) -> Finding | None:
    if job.measure is None:
        warnings.warn("The program holds no example inputs, so it is not checked.", stacklevel=1)
        return None
    if check.device is None and (absent := _missing_device()):
        warnings.warn(f"The file is not checked against PyTorch. {absent}", stacklevel=1)
        return None
    file = ModelFile(path)
    graphs = [graph for method in file.methods.values() for graph in file.graphs(method).values()]
    usual = _QUANTIZED_TOLERANCE if job.is_quantized else _LEEWAY * default_tolerance(graphs)
    with open_model(file, check.device, None) as loaded:
        announce(f"Checking against PyTorch on {loaded.device}")
        try:
            finding = Finding(loaded.device, job.measure(loaded), check.tolerance or usual)
        except Error as error:
            raise ExportError(f"The model failed its check, so it is not saved. {error}") from error
    if not finding.error <= finding.tolerance:
        raise ExportError(
            f"The model differs from PyTorch by {finding.error:.2g} of a result's largest "
            f"magnitude, and {finding.tolerance:g} is allowed, so it is not saved. Export it with "
            "more bits, or accept this with `vkdelegate export --tolerance`."
        )
    return finding


def _missing_device() -> DeviceError | None:
    """Exporting itself needs none."""
    try:
        from vkdelegate.vk.device import open_device

        open_device()
    except DeviceError as error:
        return error
    return None
