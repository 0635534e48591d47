"""Measures how exporting and loading grow with the number of nodes.

python -m scripts.stress.growth [1000 10000]

Each figure comes from a fresh process. Times are CPU seconds. It needs Linux.
"""

from __future__ import annotations

import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np

import vkdelegate

_WIDTH = 8
_NODES_PER_BLOCK = 3


def _mebibytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def _export(nodes: int, path: Path) -> dict[str, float]:
    import torch

    from vkdelegate.backend.details import VkDelegateBackend

    class Block(torch.nn.Linear):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x - super().forward(x).tanh()

    own = 0.0

    def count_time(owner: type, name: str) -> None:
        function = getattr(owner, name)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            nonlocal own
            start = process_time()
            result = function(*arguments, **keywords)
            own += process_time() - start
            return result

        setattr(owner, name, timed)

    count_time(VkDelegateBackend, "preprocess_multimethod")
    for hook in ("transform_for_pre_decomposition", "ops_to_not_decompose", "partition"):
        count_time(vkdelegate.VulkanPartitioner, hook)
    model = torch.nn.Sequential(*(Block(_WIDTH, _WIDTH) for _ in range(nodes // _NODES_PER_BLOCK)))
    start, before = process_time(), _mebibytes("VmRSS")
    vkdelegate.export(model, torch.ones(1, _WIDTH), path)
    return {
        "export in all, s": process_time() - start,
        "partitioner and backend, s": own,
        "export, MiB": _mebibytes("VmHWM") - before,
        "file, MiB": path.stat().st_size / 2**20,
    }


def _load(path: Path, small: Path) -> dict[str, float]:
    x = np.ones((1, _WIDTH), np.float32)
    vkdelegate.load(small)(x)  # starts the driver and compiles the pipelines
    start, before = process_time(), _mebibytes("VmRSS")
    with vkdelegate.load(path):
        return {"load, s": process_time() - start, "load, MiB": _mebibytes("VmHWM") - before}


def _in_a_new_process(
    function: Callable[..., dict[str, float]], *arguments: Any
) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, small = Path(folder, "model.pte"), Path(folder, "small.pte")
        _in_a_new_process(_export, 4 * _NODES_PER_BLOCK, small)
        for nodes in map(int, sys.argv[1:] or (1000, 10_000)):
            figures = _in_a_new_process(_export, nodes, path) | _in_a_new_process(
                _load, path, small
            )
            print(
                f"{nodes} nodes:",
                *(f"\n  {name}: {x:.2f}" for name, x in figures.items()),
                flush=True,
            )


if __name__ == "__main__":
    main()
