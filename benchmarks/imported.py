"""Times files of ExecuTorch's own Vulkan partitioner beside our export of the same models.

python -m benchmarks.imported prepare FOLDER [MODEL ...]    needs torchvision, and no GPU
python -m benchmarks.imported measure FOLDER
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

import vkdelegate
from benchmarks.timing import TOLERANCES, median_milliseconds, relative_error
from vkdelegate.api.inspector import Inspector

EXPORTERS = ("executorch", "vkdelegate")
_ROW = "{:<18} {:<11} {:>10} {:>8} {:>9}"


def prepare(folder: Path, names: list[str], precision: str) -> None:
    import torch
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.exir import to_edge_transform_and_lower

    from benchmarks.workloads import MODELS, Workload

    for name in names:
        model, inputs = Workload(name, MODELS[name]).build()
        place = folder / f"{name.replace('/', '')} {precision}"
        place.mkdir(parents=True, exist_ok=True)
        partitioner = VulkanPartitioner({"force_fp16": precision == "fp16"})
        program = torch.export.export(model, inputs)
        lowered = to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch()
        (place / "executorch.pte").write_bytes(lowered.buffer)
        vkdelegate.export(model, inputs, place / "vkdelegate.pte", precision=precision)
        np.savez(place / "call.npz", *inputs, expected=model(*inputs))


def measure(folder: Path) -> None:
    calls = sorted(folder.glob("*/call.npz"))
    if not calls:
        raise SystemExit(f"{folder} holds no models. Run `prepare` first.")
    print(_ROW.format("model", "exporter", "dispatches", "error", "ms"))
    passed = [_time(call.parent, exporter) for call in calls for exporter in EXPORTERS]
    if not all(passed):
        raise SystemExit("Some results differ from eager PyTorch.")


def _time(place: Path, exporter: str) -> bool:
    arrays = dict(np.load(place / "call.npz"))
    expected, inputs = arrays.pop("expected"), list(arrays.values())
    with vkdelegate.load(place / f"{exporter}.pte") as model:
        with Inspector(model).watching() as calls:
            error = relative_error(model(*inputs), expected)
        dispatches = sum(len(call.executable.dispatches) for call in calls)
        time = median_milliseconds(lambda: model(*inputs))
    print(_ROW.format(place.name, exporter, dispatches, f"{error:.1e}", f"{time:.3f}"), flush=True)
    return error <= TOLERANCES[place.name.split()[-1]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("phase", choices=["prepare", "measure"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=["ResNet-50"], help="default: ResNet-50")
    parser.add_argument("--precision", choices=list(TOLERANCES), default="fp16")
    options = parser.parse_args()
    if options.phase == "prepare":
        prepare(options.folder, options.models, options.precision)
    else:
        measure(options.folder)


if __name__ == "__main__":
    main()
