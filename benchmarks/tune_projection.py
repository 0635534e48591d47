"""Times each projection of the generative workloads under other sizes of workgroup and team.

python -m benchmarks.tune_projection FOLDER     after `benchmarks.generative prepare FOLDER`
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import vkdelegate
from benchmarks.generative import WORKLOADS, kernel_times
from benchmarks.timing import median_milliseconds
from vkdelegate.kernels import projection

# GROUP_SIZE, TEAM_SIZE and the most TURNS.
LAYOUTS = (
    *((64, 32, 4), (128, 16, 2), (128, 32, 1), (128, 32, 2), (128, 64, 2), (128, 128, 2)),
    *((256, 8, 2), (256, 16, 2), (256, 32, 1), (256, 32, 2), (256, 32, 4), (256, 64, 1)),
    *((256, 128, 1), (512, 32, 1), (512, 32, 2), (512, 64, 1)),
)
_SHARED_BYTES_PER_CHUNK = 180  # at most, which is for codes of four bits


def forcing(size: int, team: int, most_turns: int) -> Any:
    def layout(features: Any, matrix: projection.Matrix, teams: int, rows: int) -> dict[str, int]:
        turns = min(-(-matrix.depth // projection.chunk_length(matrix.format) // team), most_turns)
        return {"GROUP_SIZE": size, "TEAM_SIZE": team, "TURNS": turns, "ROWS": rows}

    return patch.object(projection, "_layout", layout)


def tune(key: str, stem: Path) -> None:
    results: dict[str, dict[str, float]] = defaultdict(dict)
    with vkdelegate.load(stem.with_suffix(".pte")) as model:
        _, inputs = WORKLOADS[key].check(model, np.load(stem.with_suffix(".npz")))
        with model._loaded.watching() as calls:
            model(*inputs)

        def record(label: str) -> None:
            calls[0][0]._plans.clear()
            results["the whole call"][label] = median_milliseconds(lambda: model(*inputs)) * 1e3
            for kernel, times in kernel_times(model, inputs).items():
                if kernel.startswith("projection"):
                    results[kernel][label] = float(np.median(times))

        record("chosen")
        features = model._loaded.device.features
        for size, team, turns in LAYOUTS:
            shared_bytes = team * turns * _SHARED_BYTES_PER_CHUNK + 16 * size + 64
            if size <= features.max_invocations and shared_bytes <= features.max_shared_bytes:
                with forcing(size, team, turns):
                    record(f"{size}/{team}/{turns}")
    for kernel, times in results.items():
        ranked = sorted(times.items(), key=lambda item: item[1])
        print(f"{key}: {kernel}\n  " + "  ".join(f"{name} {us:.1f}" for name, us in ranked))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=["smollm2", "llama", "mxfp4-1"])
    options = parser.parse_args()
    for key in options.only:
        tune(key, options.folder / key)


if __name__ == "__main__":
    main()
