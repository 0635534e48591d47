"""Times vkdelegate beside its peers, after checking each result against eager PyTorch in fp32."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch

import vkdelegate
from benchmarks import peers, report, results, startup
from benchmarks.timing import TOLERANCES, median_milliseconds, require_close
from benchmarks.workloads import WORKLOADS, Workload
from vkdelegate.api.inspector import Inspector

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
    expected = module.float()(
        *[each.float() if each.is_floating_point() else each for each in inputs]
    )
    np.savez(folder / "arrays.npz", expected.numpy(), *[each.numpy() for each in inputs])
    if with_peers:
        peers.convert_for_ncnn(workload, (module, inputs), folder)


def measure(workload: Workload, folder: Path) -> dict[str, Any]:
    expected, *arrays = np.load(folder / "arrays.npz").values()
    with vkdelegate.load(folder / "model.pte") as model:
        inputs = [model.to_device(each) for each in arrays] if workload.on_device else arrays
        with Inspector(model).watching() as calls:
            result = model(*inputs)
        result = result.numpy() if workload.on_device else result
        (call,) = calls
        graph = call.compute_graph()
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
    return row


@cache
def cuda_calls(index: int) -> dict[str, Callable[[], torch.Tensor]]:
    """Compiling takes minutes, so each model has a worker process that keeps its calls."""
    workload = WORKLOADS[index]
    calls = {"cuda_graph": peers.cuda_call(workload)}
    if workload.is_a_kind_of_model:
        calls["cuda_compiled"] = peers.cuda_call(workload, compiled=True)
    return calls


def compile_peer(index: int) -> None:
    torch.set_num_threads(1)
    cuda_calls(index)


def time_cuda(index: int, expected: Any) -> dict[str, float]:
    times: dict[str, float] = {}
    for column, call in cuda_calls(index).items():
        times |= peers.time_cuda(column, call, expected)
    return times


def measure_peers(index: int, folder: Path, compiler: Executor | None) -> dict[str, Any]:
    workload = WORKLOADS[index]
    expected, image, *_ = np.load(folder / "arrays.npz").values()
    timers: list[Callable[[], dict[str, Any]]] = []
    if compiler:
        timers.append(lambda: compiler.submit(time_cuda, index, expected).result())
    elif torch.cuda.is_available() and not workload.dynamic_shapes:
        timers.append(partial(time_cuda, index, expected))
    times: dict[str, Any] = {}
    for timer in (*timers, partial(peers.time_ncnn, workload, folder, image, expected)):
        try:
            times |= timer()
        except RuntimeError as error:
            print(f"A peer failed on {workload.key}: {error}", file=sys.stderr)
    return times


def prepare_all(
    chosen: list[int], root: Path, with_peers: bool, workers: ExitStack
) -> dict[int, Executor]:
    """Gives the worker that holds each compiled peer. All are idle by then."""
    spawn = get_context("spawn")
    compilers: dict[int, Executor] = {
        at: workers.enter_context(ProcessPoolExecutor(1, spawn))
        for at in chosen
        if with_peers and torch.cuda.is_available() and WORKLOADS[at].is_a_kind_of_model
    }
    compiling = [compiler.submit(compile_peer, at) for at, compiler in compilers.items()]
    missing = [at for at in chosen if not (folder_of(WORKLOADS[at], root) / "arrays.npz").exists()]
    with ProcessPoolExecutor(os.cpu_count(), spawn) as pool:
        for job in [pool.submit(prepare, at, root, with_peers) for at in missing]:
            job.result()
    wait(compiling)
    return compilers


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the workloads with one of these in their name")
    parser.add_argument("--json", type=Path, default=results.PATH)
    parser.add_argument("--exports", type=Path, help="keep the exported files here, and reuse them")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    options = parser.parse_args()
    chosen = [
        at
        for at, each in enumerate(WORKLOADS)
        if any(word.lower() in each.key.lower() for word in options.only or [""])
    ]

    rows: dict[int, results.Row] = {}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as workers:
        root = options.exports or Path(scratch)
        compilers = prepare_all(chosen, root, options.peers, workers)
        for at in chosen:
            folder = folder_of(WORKLOADS[at], root)
            try:
                rows[at] = measure(WORKLOADS[at], folder)
            except (SystemExit, vkdelegate.Error) as failure:
                print(failure, file=sys.stderr)
                continue
            if options.peers:
                rows[at] |= measure_peers(at, folder, compilers.get(at))
            print(WORKLOADS[at].key, report.times_of(rows[at]), flush=True)
            results.save(options.json, "workloads", list(rows.values()))
    if failed := [WORKLOADS[at].key for at in chosen if at not in rows]:
        raise SystemExit(f"These failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
