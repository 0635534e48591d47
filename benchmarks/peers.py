"""Times the same workloads on PyTorch CUDA and on ncnn's Vulkan backend, where installed."""

from __future__ import annotations

import importlib.util
import subprocess
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.timing import median_milliseconds, relative_error
from benchmarks.workloads import MODELS, Built, Workload


def as_if_eager() -> AbstractContextManager[object]:
    """If it knows that a graph is being captured, transformers builds an attention mask that hides
    nothing, and so misses the fastest attention kernel."""
    return patch.object(torch.cuda, "is_current_stream_capturing", return_value=False)


def time_cuda(workload: Workload, expected: Any) -> dict[str, float]:
    if not torch.cuda.is_available() or workload.dynamic_shapes:
        return {}
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    module, inputs = workload.build()
    dtype = torch.float16 if workload.precision == "fp16" else torch.float32
    module = module.to("cuda", dtype)
    resident = [each.to("cuda", dtype if each.is_floating_point() else None) for each in inputs]
    if inputs[0].dim() == 4 and not workload.on_device:
        module = module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def finish(result: torch.Tensor) -> torch.Tensor:
        torch.cuda.synchronize()
        return result

    def call(run: Any) -> torch.Tensor:
        if workload.on_device:
            return finish(run())
        for target, source in zip(resident, inputs, strict=True):
            target.copy_(source.cuda())
        return run().float().cpu()  # type: ignore[no-any-return]

    eager = median_milliseconds(lambda: call(lambda: module(*resident)))
    graph = torch.cuda.CUDAGraph()
    has_mask = any(not each.is_floating_point() for each in inputs)  # it must not look at that
    with torch.cuda.graph(graph), nullcontext() if has_mask else as_if_eager():
        result = module(*resident)

    def replay() -> Any:
        graph.replay()
        return result

    error = relative_error(call(replay).cpu(), expected)
    return {
        "cuda_eager_ms": eager,
        "cuda_graph_ms": median_milliseconds(lambda: call(replay)),
        "cuda_error": error,
    }


def convert_for_ncnn(workload: Workload, built: Built, folder: Path) -> None:
    converter = importlib.util.find_spec("pnnx")
    module, inputs = built
    if (
        converter is None
        or converter.origin is None
        or workload.name not in MODELS
        or len(inputs) > 1
    ):
        return
    torch.jit.trace(module, inputs, check_trace=False).save(folder / "traced.pt")
    shape = str(list(inputs[0].shape)).replace(" ", "")
    command = [
        str(Path(converter.origin).with_name("pnnx")),
        "traced.pt",
        f"inputshape={shape}",
        "fp16=0",
    ]
    subprocess.run(command, cwd=folder, capture_output=True, check=False)


def time_ncnn(workload: Workload, folder: Path, image: Any, expected: Any) -> dict[str, Any]:
    if not (folder / "traced.ncnn.bin").exists() or not importlib.util.find_spec("ncnn"):
        return {}
    import ncnn

    with ncnn.Net() as net:
        net.opt.use_vulkan_compute = True
        net.opt.num_threads = 1  # more only wait for each other
        net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = (
            workload.precision == "fp16"
        )
        if net.load_param(str(folder / "traced.ncnn.param")) or net.load_model(
            str(folder / "traced.ncnn.bin")
        ):
            return {}

        def call() -> Any:
            with net.create_extractor() as extractor:
                extractor.input("in0", ncnn.Mat(image[0]))
                return np.array(extractor.extract("out0")[1])

        error = relative_error(call(), expected)
        return {
            "ncnn_error": error if np.isfinite(error) else None,
            "ncnn_ms": median_milliseconds(call),
        }
