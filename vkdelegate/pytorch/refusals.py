"""Says in our own words why torch or ExecuTorch gave up on a model. Their text follows."""

from __future__ import annotations

import os
import traceback
from pathlib import Path

import torch

from vkdelegate.errors import Error, ExportError, OutOfMemoryError, internal_error
from vkdelegate.partitioner.report import PartitionReport

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_TORCH = str(Path(torch.__file__).parent) + os.sep

# What to say if the text of an exception holds one of these phrases.
_CAUSES = {
    ("extract specialized integer from data-dependent",): (
        "it needs as a plain int a number that depends on data. Write x.item() for int(x), and "
        "x.shape[0] for len(x), and do not loop over such a size. A few of torch's own functions, "
        "such as cov and take_along_dim, need one too."
    ),
    ("Guard failed on the same frame",): (
        "a branch or a loop assumes something of a size that depends on data, such as that it is "
        "not 0. Give the body the mask, and select inside it."
    ),
    ("data-dependent", "Data-dependent"): (
        "Python code needs the data in a tensor, as `if x.any():` and `assert` do. Use torch.where "
        "or torch.cond to choose, and torch._check to assert."
    ),
    ("Constraints violated", "conflict between"): (
        "it does not hold for all the sizes that dynamic_shapes asks for. Narrow those, or use "
        "torch.export.Dim.AUTO, which keeps the model's own conditions."
    ),
    ("dynamic_shapes",): (
        "dynamic_shapes does not fit the inputs. Give it an entry for each, nested as they are."
    ),
    ("register it as buffer", "mutated in the forward"): (
        "it changes a tensor that is a plain attribute. Register that with register_buffer."
    ),
    ("'complex' object",): (
        "it gives a complex Python number to an operator that cannot hold one. Use a tensor."
    ),
    ("expected compiled_fn to be GraphModule",): (
        "it changes one of several buffers that share memory. Give each its own, with clone()."
    ),
    ("EncoderDecoderCache",): (
        "it returns the cache of an encoder-decoder model. To generate with it, use "
        "vkdelegate.export_seq2seq_lm. For one pass, give it use_cache=False."
    ),
    ("_Packed",): (
        "it returns a packed sequence, or uses its data. Unpack it first, with pad_packed_sequence."
    ),
    ("'Optional[Generator]'",): (
        "it draws from a torch.Generator of its own, which a file cannot hold. Leave that out, and "
        "give vkdelegate.load a seed."
    ),
    ("when training",): "it is in train mode. Call eval() on it.",
    ("graph_output_allocated not set",): (
        "it returns no tensor, and ExecuTorch needs one. Return the tensor and not its `.item()`."
    ),
}


def untraceable(error: Exception) -> Error:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if _is_the_users(frame.filename)]
    place = f" at {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""
    fallback = (
        "it fails on the example inputs, or does what torch.export cannot record. Check that it "
        "runs on them, and that it computes only with tensors."
    )
    return _refusal(f"Export cannot trace the model{place}", error, fallback, "torch")


def _is_the_users(filename: str) -> bool:
    is_standard = os.path.dirname(filename) == os.path.dirname(os.__file__)
    return not (is_standard or filename.startswith((_PACKAGE, _TORCH, "<")))


def unlowerable(error: Exception, report: PartitionReport) -> Error:
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    if innermost.filename.startswith(_PACKAGE) and not isinstance(error, MemoryError):
        return internal_error(error, "lowering the model")
    fallback = "ExecuTorch does not take one of its calls. Write that call in another way."
    calls = f"\nThese were left to it. {report.describe_refusals()}" if report.refused else ""
    return _refusal("Export cannot lower the model", error, fallback, "ExecuTorch", calls)


def _refusal(opening: str, error: Exception, fallback: str, speaker: str, end: str = "") -> Error:
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or "can't allocate memory" in text:
        return OutOfMemoryError(f"{opening}: the host ran out of memory.")
    known = (cause for phrases, cause in _CAUSES.items() if any(each in text for each in phrases))
    return ExportError(f"{opening}: {next(known, fallback)}\n{speaker} says: {text}{end}")
