"""Run a model once, and show or save its results.

examples:
  vkdelegate run model.pte                       with seeded random inputs
  vkdelegate run model.pte image.npy -o out.npz
  vkdelegate run model.pte input_ids=ids.npy attention_mask=mask.bin
  vkdelegate run model.pte inputs.safetensors --method encode --data weights.ptd
  vkdelegate run bundle.bpte                     checks its test cases
"""

from __future__ import annotations

import argparse
import json
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from vkdelegate.api.inspector import Inspector
from vkdelegate.api.loaded_file import LoadedFile
from vkdelegate.api.model import open_model
from vkdelegate.api.model_file import ModelFile
from vkdelegate.cli import array_files, bundled, inputs
from vkdelegate.cli.terminal import print_table
from vkdelegate.errors import plain
from vkdelegate.runtime.conversion import Array

_SHOWN_ELEMENTS = 6


def configure(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.npz", help="or .npy, for one")
    parser.add_argument(
        "--tolerance",
        type=inputs.positive,
        help="for a .bpte's test cases, as a share of a result's largest magnitude",
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def execute(options: argparse.Namespace) -> None:
    file = inputs.open_file(options)
    if file.test_cases is not None and not inputs.input_words(options) and not options.output:
        with closing(LoadedFile(file, options.device)) as loaded:
            bundled.check(loaded, options.method, options.tolerance, options.json)
    else:
        _run_once(file, options)


def _run_once(file: ModelFile, options: argparse.Namespace) -> None:
    with open_model(file, options.device, options.method, seed=options.seed) as model:
        inspector = Inspector(model)
        signature = inspector.signature
        seed = None if inputs.input_words(options) or not signature.inputs else options.seed
        values = inputs.choose_inputs(options, signature)
        if options.output:
            array_files.check_output_path(options.output, len(signature.outputs))
        start = time.perf_counter()
        results = inspector.run(values)
        milliseconds = (time.perf_counter() - start) * 1e3

    arrays: dict[str, Array] = {}
    for output, result in zip(signature.outputs, results):
        if result is not None:
            arrays[_unused_name(output.name, arrays)] = np.asarray(result)
    if options.output:
        array_files.write_arrays(options.output, arrays)

    if options.json:
        report = {
            "device": model.device,
            "method": signature.name,
            "seed": seed,
            "milliseconds": milliseconds,
            "outputs": [_summary(name, array) for name, array in arrays.items()],
        }
        print(json.dumps(report, indent=2))
        return
    source = "" if seed is None else f", on random inputs (seed {seed})"
    print(plain(f"{signature.name} on {model.device}: first call {milliseconds:.1f} ms{source}"))
    rows = [(name, a.dtype, list(a.shape), _preview(a)) for name, a in arrays.items()]
    print_table(("output", "type", "shape", "values"), rows)
    if options.output:
        print(plain(f"Wrote {options.output}"))


def _unused_name(name: str, taken: dict[str, Array]) -> str:
    """A name that is safe inside an archive. The model's own could be a path, or come twice."""
    name = "".join(c if c.isalnum() or c in "_.- " else "_" for c in name[:200])
    while name in taken:
        name += "_"
    return name


def _summary(name: str, array: Array) -> dict[str, Any]:
    summary = {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}
    if array.dtype.kind not in "biuf":
        return summary
    finite = array[np.isfinite(array)]
    low, high = (finite.min().item(), finite.max().item()) if finite.size else (None, None)
    return {**summary, "min": low, "max": high, "non_finite": array.size - finite.size}


def _preview(array: Array) -> str:
    style = "{:.5g}" if array.dtype.kind in "fc" else "{}"
    shown = " ".join(map(style.format, array.flat[:_SHOWN_ELEMENTS].tolist()))
    return shown + (" ..." if array.size > _SHOWN_ELEMENTS else "")
