"""Compare eager PyTorch with the GPU, and name the first layer that differs. It needs torch.

examples:
  vkdelegate verify model.pt2                    with the example inputs that the file holds
  vkdelegate verify model.pt2 image.npy --precision fp16 --keep-fp32 head

The file is one that torch.export.save wrote. Loading it can run code, so it must be one you trust.
"""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import asdict
from functools import partial

import vkdelegate
from vkdelegate.cli import inputs
from vkdelegate.errors import Error, plain


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.pt2")
    parser.add_argument("inputs", nargs="*", default=[], metavar="[NAME=]INPUT", help="as for run")
    parser.add_argument("--precision", choices=["fp32", "fp16", "fast"], default="fp32")
    parser.add_argument(
        "--keep-fp32", action="append", default=[], metavar="MODULE", help="a path or a class"
    )
    parser.add_argument(
        "--tolerance", type=inputs.positive, help="as a share of a result's largest magnitude"
    )
    parser.add_argument("--device", help="a device's index, or part of its name")
    parser.add_argument("--json", action="store_true", help="print the finding as JSON")


def execute(options: argparse.Namespace) -> None:
    vkdelegate.verify  # noqa: B018  (says what to install if torch is missing)
    from vkdelegate.pytorch.verify import verify_file

    result = verify_file(
        options.model,
        partial(inputs.read_inputs, words=options.inputs) if options.inputs else None,
        options.device,
        options.tolerance,
        precision=options.precision,
        keep_fp32=options.keep_fp32,
    )
    if options.json:
        error = result.error if math.isfinite(result.error) else None
        print(json.dumps({"ok": result.ok, **asdict(result), "error": error}, indent=2))
    if not result.ok:
        raise Error(str(result))
    if not options.json:
        print(plain(str(result)))
