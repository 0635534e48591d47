"""Times vkdelegate beside its peers, after checking each result against eager PyTorch in fp32."""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch

import vkdelegate
from benchmarks import peers, report, startup
from benchmarks.timing import TOLERANCES, median_milliseconds, require_close
from benchmarks.workloads import WORKLOADS, Workload

REPEATED, REPEATS = ("ResNet-50", "MiniLM-L6"), 1000
LOADED = "ResNet-50 fp16"


def folder_of(workload: Workload, root: Path) -> Path:
    return root / "".join(letter if letter.isalnum() else "-" for letter in workload.key.lower())


def prepare(index: int, root: Path, with_peers: bool) -> None:
    """Exports one workload and saves its inputs and expected result. Runs in a worker process."""
    workload = WORKLOADS[index]
    folder = folder_of(workload, root)
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(2)
    module, inputs = workload.build()
    options = {"precision": workload.precision, "dynamic_shapes": workload.dynamic_shapes}
    vkdelegate.export(module, inputs, folder / "model.pte", **options)
    if with_peers:
        peers.convert_for_ncnn(workload, (module, inputs), folder)
    expected = module.float()(
        *[each.float() if each.is_floating_point() else each for each in inputs]
    )
    np.savez(folder / "arrays.npz", expected.numpy(), *[each.numpy() for each in inputs])


def measure(workload: Workload, folder: Path, with_peers: bool) -> dict[str, Any]:
    expected, *arrays = np.load(folder / "arrays.npz").values()
    with vkdelegate.load(folder / "model.pte") as model:
        inputs = [model.to_device(each) for each in arrays] if workload.on_device else arrays
        with model._loaded.watching() as calls:
            result = model(*inputs)
        result = result.numpy() if workload.on_device else result
        ((delegate, given),) = calls
        graph = delegate.plan(given, workload.on_device).graph
        row = {
            "name": workload.name,
            "precision": workload.precision,
            "device": model.device,
            "flops": workload.flops,
            "moved_bytes": workload.moved_bytes,
            "error": require_close(workload.key, result, expected, TOLERANCES[workload.precision]),
            "ms": median_milliseconds(lambda: model(*inputs)),
            "dispatches": len(graph.nodes),
            "activation_bytes": sum(graph.memory.arenas),
            "live_bytes": graph.memory.peak_live_bytes,
        }
        if workload.name in REPEATED:
            if any(model(*inputs).tobytes() != result.tobytes() for _ in range(REPEATS)):
                raise SystemExit(f"{workload.key} does not always give the same bits")
            row["identical_runs"] = REPEATS
    if workload.key == LOADED:
        row |= startup.load_seconds(folder)
    if workload.dynamic_shapes:
        row |= startup.shape_milliseconds(folder)
    elif with_peers:
        row |= peers.time_cuda(workload, expected)
        row |= peers.time_ncnn(workload, folder, arrays[0], expected)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the workloads with one of these in their name")
    parser.add_argument("--json", type=Path, default=Path("benchmarks/results.json"))
    parser.add_argument("--exports", type=Path, help="keep the exported files here, and reuse them")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    options = parser.parse_args()
    chosen = [
        at
        for at, each in enumerate(WORKLOADS)
        if any(word.lower() in each.key.lower() for word in options.only or [""])
    ]

    with tempfile.TemporaryDirectory() as scratch:
        root = options.exports or Path(scratch)
        missing = [
            at for at in chosen if not (folder_of(WORKLOADS[at], root) / "arrays.npz").exists()
        ]
        with ProcessPoolExecutor(os.cpu_count(), get_context("spawn")) as pool:
            for job in [pool.submit(prepare, at, root, options.peers) for at in missing]:
                job.result()
        rows = []
        print(report.HEADER)
        for workload in (WORKLOADS[at] for at in chosen):
            rows.append(measure(workload, folder_of(workload, root), options.peers))
            print(report.table_row(rows[-1]), flush=True)
            options.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
