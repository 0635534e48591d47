"""Loads a saved model, and works out how to export it and what its file carries."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from vkdelegate.errors import ExportError
from vkdelegate.huggingface.hub.checkpoint import Checkpoint, saved_files
from vkdelegate.huggingface.hub.generative import Generative
from vkdelegate.huggingface.hub.one_pass import OnePass
from vkdelegate.huggingface.hub.samples import samples
from vkdelegate.huggingface.hub.tasks import Task
from vkdelegate.pytorch.checked import Job
from vkdelegate.text.carried import DESCRIPTION


@torch.no_grad()
def model_job(
    checkpoint: Checkpoint, task: Task, context: int | None, options: Mapping[str, Any]
) -> Job:
    """`options` are those of `export`."""
    is_decoder = task.generates and not checkpoint.config.is_encoder_decoder
    if "conversations" in options and not is_decoder:
        raise ExportError("conversations is for a decoder alone, such as Llama. Leave it out.")
    processor = _processor(checkpoint, is_decoder)
    model, left_out = checkpoint.model(task)
    files = saved_files(
        model.config, processor, model.generation_config if task.generates else None
    )
    exporter = (
        Generative(model, processor, context)
        if task.generates
        else OnePass(model, samples(model, processor, context), left_out)
    )
    description = {"task": task.name, "model": type(model).__name__, **exporter.describe(files)}
    if checkpoint.revision is not None:  # a folder's path is nobody else's business
        description |= {"id": checkpoint.name, "revision": checkpoint.revision}
    files[DESCRIPTION] = json.dumps(description).encode()
    return Job(
        task=task.name,
        write=torch.no_grad()(partial(exporter.write, files=files, **options)),
        measure=torch.no_grad()(exporter.measure),
        is_quantized=bool(options.get("quantize")),
    )


def _processor(checkpoint: Checkpoint, is_decoder: bool) -> Any:
    """A decoder can still chat if its processor for pictures needs a package that is absent."""
    try:
        return checkpoint.processor()
    except ExportError as error:
        if not is_decoder or (tokenizer := checkpoint.tokenizer()) is None:
            raise
        warnings.warn(f"The file carries only the tokenizer. {error}", stacklevel=1)
        return tokenizer
