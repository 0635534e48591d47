"""Export a model of Hugging Face, or a .pt2 file, and check it. It needs torch.

examples:
  vkdelegate export HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2.pte --precision fp16
  vkdelegate export ./my-bert -o bert.pte --task feature-extraction --context 128
  vkdelegate export model.pt2 -o model.pte --native

The file carries the model's tokenizer and settings. A .pt2 is what torch.export.save writes.
Loading one can run code, so it must be one you trust.
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vkdelegate.cli import array_files, inputs, terminal
from vkdelegate.errors import ExportError, needing_extras, plain

if TYPE_CHECKING:
    from vkdelegate.pytorch.checked import Job

_FOR_TRANSFORMERS = ("task", "revision", "context", "conversations")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an id on Hugging Face, a folder, or a .pt2")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.pte")
    parser.add_argument("--task", help="a pipeline's name (default: what the model was saved for)")
    parser.add_argument("--revision", help="a branch, a tag or a commit on Hugging Face")
    parser.add_argument("--precision", choices=["fp32", "fp16", "fast"], default="fp32")
    parser.add_argument("--quantize", metavar="FORMAT", help="of the weights, such as int8 or int4")
    parser.add_argument(
        "--keep-fp32", action="append", default=[], metavar="MODULE", help="a path or a class"
    )
    parser.add_argument("--context", type=int, metavar="TOKENS", help="the longest text")
    parser.add_argument("--conversations", type=int, metavar="N", help="held at once by a decoder")
    parser.add_argument("--native", action="store_true", help="also run without Python")
    parser.add_argument("--device", help="for the check: a device's index, or part of its name")
    parser.add_argument(
        "--tolerance", type=inputs.positive, help="as a share of a result's largest magnitude"
    )
    parser.add_argument("--no-check", action="store_true", help="do not compare with PyTorch")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


@terminal.plain_warnings()
def execute(options: argparse.Namespace) -> None:
    start = time.monotonic()
    target = array_files.destination(options.output)
    if target.exists() and os.path.exists(options.model) and target.samefile(options.model):
        raise ExportError(f"{options.output} is the model itself. Name a file such as model.pte.")
    if options.device is not None and not options.no_check:
        from vkdelegate.vk.device import open_device

        open_device(options.device)  # a wrong one would otherwise show only after the export

    def announce(stage: str) -> None:
        terminal.print_note(f"[{time.monotonic() - start:3.0f} s] {stage}")

    announce(f"Loading {options.model}")
    with needing_extras("vkdelegate export", "hub" if _is_pretrained(options.model) else "export"):
        with _without_logs():  # torchao lists the CUDA libraries that it cannot load
            from vkdelegate.pytorch.checked import Check, write_checked

        job = _job(options)
    check = None if options.no_check else Check(options.device, options.tolerance)
    finding = write_checked(job, target, check, announce)
    size = target.stat().st_size
    if options.json:
        report = {"file": str(options.output), "bytes": size, "task": job.task}
        print(json.dumps(report | {"check": finding and asdict(finding)}, indent=2))
        return
    purpose = f", for {job.task}" if job.task else ""
    print(plain(f"Wrote {options.output}: {terminal.byte_size(size)}{purpose}."))
    if finding:
        print(
            f"It differs from PyTorch by {finding.error:.2g} of a result's largest magnitude, "
            f"where {finding.tolerance:g} is allowed."
        )


@contextmanager
def _without_logs() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _is_pretrained(model: str) -> bool:
    return os.path.isdir(model) or not (model.endswith(".pt2") or os.path.exists(model))


def _job(options: argparse.Namespace) -> Job:
    from vkdelegate.backend.options import Options
    from vkdelegate.pytorch.checked import program_job

    chosen: dict[str, Any] = {
        name: getattr(options, name) for name in ("precision", "quantize", "keep_fp32")
    }
    Options(**chosen)  # fails before any download
    chosen["native"] = options.native
    if not _is_pretrained(options.model):
        if given := [name for name in _FOR_TRANSFORMERS if getattr(options, name) is not None]:
            raise ExportError(f"--{given[0]} is for models of transformers. Leave it out.")
        return program_job(options.model, **chosen)
    with _without_logs():  # it imports more of torchao
        import transformers.modeling_utils  # noqa: F401
    from vkdelegate.huggingface.hub.checkpoint import Checkpoint
    from vkdelegate.huggingface.hub.job import model_job

    if options.conversations is not None:
        chosen["conversations"] = options.conversations
    checkpoint = Checkpoint(options.model, options.revision)
    return model_job(checkpoint, checkpoint.task(options.task), options.context, chosen)
