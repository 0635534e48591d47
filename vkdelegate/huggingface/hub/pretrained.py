"""`from_pretrained`, and its cache of exported models."""

from __future__ import annotations

import gc
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import transformers

import vkdelegate
from vkdelegate.api.model import load
from vkdelegate.backend.options import Options
from vkdelegate.errors import ExportError, FormatError, UnsupportedError, only_our_errors
from vkdelegate.huggingface.hub.checkpoint import Checkpoint
from vkdelegate.huggingface.hub.job import model_job
from vkdelegate.huggingface.hub.stand_ins import stand_in
from vkdelegate.huggingface.hub.stand_ins.generating import WHISPER_ADVICE
from vkdelegate.pytorch.checked import Check, write_checked
from vkdelegate.vk import disk_cache


@only_our_errors("loading the pretrained model")
def from_pretrained(
    source: str | os.PathLike[str],
    *,
    task: str | None = None,
    revision: str | None = None,
    precision: str | None = None,
    quantize: str | None = None,
    context: int | None = None,
    device: int | str | None = None,
) -> Any:
    """A model of transformers that runs on the GPU, and holds no torch weights.

    The first call exports it, checks it against PyTorch, and keeps the file for later calls.

    Args:
        source: An id on Hugging Face, a model's folder, or a file from `vkdelegate export`.
        task: By default, the one that the model was saved for.
        revision: A branch, a tag or a commit on Hugging Face.
        precision, quantize: As for `export`. By default, float32.
        context: The most tokens in a text.
        device: As for `load`.
    """
    from vkdelegate.vk.device import open_device

    if not isinstance(source, str | os.PathLike):
        raise ExportError(f"source must be an id or a path, but is a {type(source).__name__}.")
    name = os.fsdecode(source)
    if name.endswith(".pte") or os.path.isfile(name):
        if any(each is not None for each in (task, revision, precision, quantize, context)):
            raise ExportError(f"{name} is already exported. Leave out every option but device.")
        return stand_in(load(name, device=device))
    options: dict[str, Any] = {
        "precision": "fp32" if precision is None else precision,
        "quantize": quantize,
    }
    Options(**options)  # these two fail before any download
    open_device(device)
    checkpoint = Checkpoint(name, revision)
    chosen = checkpoint.task(task)
    if chosen.generates and checkpoint.config.model_type == "whisper":
        raise UnsupportedError(WHISPER_ADVICE)  # before the export, which takes long
    path = _cached_path(checkpoint.fingerprint(), chosen.name, chosen.loader, context, options)

    def cached() -> Any:
        return stand_in(load(path, device=device, verify_weights=True))

    try:
        with suppress(FormatError):  # it is absent or damaged
            return cached()
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            with suppress(FormatError):  # another process may have made it meanwhile
                return cached()
            job = model_job(checkpoint, chosen, context, options)
            write_checked(job, path, Check(device), lambda stage: None)
            del job
            gc.collect()  # a trace leaves the weights in cycles
            return cached()
    except OSError as error:
        raise ExportError(
            f"Cannot keep the export in {path.parent}: {error.strerror or error}. Set "
            "VKDELEGATE_CACHE to a folder that you can write."
        ) from error


def _cached_path(*choices: object) -> Path:
    key = json.dumps([vkdelegate.__version__, transformers.__version__, *choices], default=repr)
    return disk_cache.folder() / "models" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pte"
