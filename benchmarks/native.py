"""Times the native runtime beside Python's, once both have given the same bits.

make native
python -m benchmarks.native prepare FOLDER     export for this device
python -m benchmarks.native measure FOLDER
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import vkdelegate
from benchmarks import results
from benchmarks.decoders import DECODERS
from benchmarks.phases import parser_for
from benchmarks.startup import NEW_LENGTHS, OTHER_LENGTH, bytecode_in
from benchmarks.timing import median_milliseconds, milliseconds_once, warm_up
from benchmarks.workloads import WORKLOADS
from scripts import c_api

Call = tuple[Any, ...]  # a method's name, and then its inputs

_BUILD = Path(__file__).parents[1] / "build" / "native"
_STARTS = 10


def _text(length: int) -> Call:
    return "forward", np.arange(1000, 1000 + length)[None], np.ones((1, length), np.int64)


def _workload(key: str, path: Path, **options: Any) -> list[Call]:
    (workload,) = (each for each in WORKLOADS if each.key == key)
    module, inputs = workload.build()
    options |= {"precision": workload.precision, "dynamic_shapes": workload.dynamic_shapes}
    vkdelegate.export(module, inputs, path, **options)
    others = list(map(_text, (1, 7, 77, 512))) if workload.dynamic_shapes else []
    return [*others, ("forward", *[each.numpy() for each in inputs])]


class _Memory(torch.nn.Module):
    """Writes a row of its state if it is given one, and otherwise sums them."""

    rows: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rows", torch.arange(256 * 512.0).view(256, 512).sin())

    def forward(self, *row_and_place: torch.Tensor) -> torch.Tensor:
        if not row_and_place:
            return self.rows.sum(0)
        row, place = row_and_place
        return (self.rows.index_copy_(0, place, row) @ row.T).softmax(0)


def _stateful(path: Path, **options: Any) -> list[Call]:
    writes = [(torch.randn(1, 512), torch.tensor([place])) for place in (3, 200)]
    examples = {"forward": writes[0], "read": ()}
    methods = {name: torch.export.export(_Memory(), each) for name, each in examples.items()}
    vkdelegate.export(methods, path, **options)
    first, second = (("forward", row.numpy(), place.numpy()) for row, place in writes)
    return [first, ("read",), second, ("read",), first]


def _language_model(path: Path, **options: Any) -> list[Call]:
    decoder = replace(DECODERS["smollm2"], long_prompt=256)
    options |= {"context": decoder.context, "precision": "fp16", "quantize": "int4"}
    vkdelegate.export_causal_lm(decoder.build(), path, **options)
    tokens = np.random.default_rng(0).integers(decoder.vocabulary, size=(1, 34))
    prompt, *steps = (
        ("forward", tokens[:, start:end], np.array([start]))
        for start, end in ((0, 32), (32, 33), (33, 34))
    )
    return [prompt, ("logits",), steps[0], ("logits",), steps[1]]


# Each exports a file and gives the calls to compare. The last of those is timed.
_MODELS: dict[str, tuple[str, Callable[..., list[Call]]]] = {
    "minilm": ("MiniLM-L6, dynamic length", partial(_workload, "MiniLM-L6, dynamic length fp16")),
    "resnet": ("ResNet-18", partial(_workload, "ResNet-18 fp16")),
    "external": (
        "ResNet-50, external weights",
        partial(_workload, "ResNet-50 fp16", external_weights=True),
    ),
    "stateful": ("A small model with state and two methods", _stateful),
    "smollm2": ("SmolLM2-135M in int4, one token", _language_model),
}


def prepare(key: str, folder: Path, device: str) -> None:
    torch.set_num_threads(2)
    _, export = _MODELS[key]
    calls = export(folder / f"{key}.pte", native=[device])
    (folder / f"{key}.calls").write_bytes(pickle.dumps(calls))


def _calls(path: Path) -> list[Call]:
    calls: list[Call] = pickle.loads(path.with_suffix(".calls").read_bytes())
    return calls


@contextmanager
def _opened(library: c_api.Library, path: Path) -> Iterator[tuple[c_api.Model, vkdelegate.Model]]:
    data = path.parent.glob(f"{path.stem}.ptd")
    with library.open(path, *data) as native, vkdelegate.load(path) as python:
        yield native, python


def _row(name: str, native_ms: float, python_ms: float) -> results.Row:
    row = {"name": name, "native_ms": native_ms, "python_ms": python_ms}
    print(row, flush=True)
    return row


def measure_call(name: str, library: c_api.Library, path: Path) -> results.Row:
    with _opened(library, path) as (native, python):
        for method, *inputs in _calls(path):
            (found,), expected = native.run(method, *inputs), python.method(method)(*inputs)
            if found.tobytes() != expected.tobytes():
                raise SystemExit(f"{name}: {method} gives other bits natively than in Python")
        timed = native.bind(method, *inputs), partial(python.method(method), *inputs)
        return _row(name, *map(median_milliseconds, timed)) | {"device": python.device}


def measure_new_lengths(library: c_api.Library, path: Path) -> results.Row:
    def first_calls(bind: Callable[..., Callable[[], object]]) -> float:
        warm_up(bind(*_text(OTHER_LENGTH)))
        return median(milliseconds_once(bind(*_text(length))) for length in NEW_LENGTHS)

    for _ in ("to compile the pipelines", "to measure"):
        with _opened(library, path) as (native, python):
            times = first_calls(native.bind), first_calls(lambda _, *x: partial(python, *x))
    return _row("MiniLM's first call at a new length, with warm pipelines", *times)


def measure_start(path: Path) -> list[results.Row]:
    """From the start of a process to its end. The first run of each fills the caches."""
    files = [path.with_name(f"input{at}.npy") for at in range(2)]
    for file, array in zip(files, _calls(path)[0][1:], strict=True):
        np.save(file, array)
    arguments = [path, *files, "-o", path.with_name("result.npy")]
    runner, command = [_BUILD / "vkdelegate-run"], [sys.executable, "-m", "vkdelegate"]
    bytecode = bytecode_in(path.parent / "pyc")

    def process_ms(*words: Any) -> float:
        options: Any = {"check": True, "capture_output": True, "env": os.environ | bytecode}
        run = partial(subprocess.run, words, **options)
        run()
        return median(milliseconds_once(run) for _ in range(_STARTS))

    whole = process_ms(*runner, *arguments), process_ms(*command, "run", *arguments)
    device = process_ms(*runner, "--describe"), process_ms(*command, "devices")
    return [
        _row("A process that runs the small model once", *whole),
        _row("A process that only describes the device", *device),
    ]


def main() -> None:
    options = parser_for(__doc__, _MODELS).parse_args()
    library = c_api.Library(_BUILD / "libvkdelegate.so")
    if options.phase == "prepare":
        options.folder.mkdir(parents=True, exist_ok=True)
        export = partial(prepare, folder=options.folder, device=library.describe())
        with ProcessPoolExecutor(len(options.only), get_context("spawn")) as pool:
            list(pool.map(export, options.only))
        return
    paths = {key: options.folder / f"{key}.pte" for key in options.only}
    rows = [measure_call(_MODELS[key][0], library, path) for key, path in paths.items()]
    if "minilm" in paths:
        rows.append(measure_new_lengths(library, paths["minilm"]))
    if "stateful" in paths:
        rows += measure_start(paths["stateful"])
    results.save(options.json, "native", rows)


if __name__ == "__main__":
    main()
