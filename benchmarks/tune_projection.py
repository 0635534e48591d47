"""Times each projection of the generative workloads under other sizes of workgroup and team.

python -m benchmarks.tune_projection FOLDER     after `benchmarks.generative prepare FOLDER`
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.generative import WORKLOADS, kernel_times
from benchmarks.timing import median_milliseconds
from vkdelegate.api.model import open_model
from vkdelegate.api.model_file import ModelFile
from vkdelegate.format.tuning import ProjectionLayout
from vkdelegate.vk.device import open_device

# The fields of `ProjectionLayout`.
LAYOUTS = (
    *((64, 32, 4), (128, 16, 2), (128, 32, 1), (128, 32, 2), (128, 64, 2), (128, 128, 2)),
    *((256, 8, 2), (256, 16, 2), (256, 32, 1), (256, 32, 2), (256, 32, 4), (256, 64, 1)),
    *((256, 128, 1), (512, 32, 1), (512, 32, 2), (512, 64, 1)),
)


def tune(key: str, stem: Path) -> None:
    results: dict[str, dict[str, float]] = defaultdict(dict)
    file, own = ModelFile(stem.with_suffix(".pte")), open_device().target
    layouts = {"/".join(map(str, each)): ProjectionLayout(*each) for each in LAYOUTS}
    for label, layout in {"chosen": None, **layouts}.items():
        with open_model(
            file, None, None, target=own.with_tuning(projection_layout=layout)
        ) as model:
            _, inputs = WORKLOADS[key].check(model, np.load(stem.with_suffix(".npz")))
            results["the whole call"][label] = median_milliseconds(partial(model, *inputs)) * 1e3
            for kernel, times in kernel_times(model, inputs).items():
                if kernel.startswith("projection"):
                    results[kernel][label] = float(np.median(times))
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
