"""Times the same workloads on PyTorch CUDA and on ncnn's Vulkan backend, where installed."""

from __future__ import annotations

import importlib.util
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.networks import Built
from benchmarks.timing import median_milliseconds, relative_error
from benchmarks.workloads import COMMON_MODELS, Workload


def as_if_eager() -> AbstractContextManager[object]:
    """If it knows that a graph is being captured, transformers builds an attention mask that hides
    nothing, and so misses the fastest attention kernel."""
    return patch.object(torch.cuda, "is_current_stream_capturing", return_value=False)


def as_cuda_graph(step: Callable[[], object]) -> Callable[[], object]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


class _Converting(torch.nn.Module):
    """Channels-last, in the workload's precision. It converts its inputs and result on the GPU."""

    def __init__(self, module: torch.nn.Module, workload: Workload, rank: int) -> None:
        super().__init__()
        self._dtype = torch.float16 if workload.precision == "fp16" else torch.float32
        self._layout = torch.channels_last_3d if rank == 5 else torch.channels_last
        self._on_device = workload.on_device
        self.module = module.to("cuda", self._dtype, memory_format=self._layout)  # type: ignore[call-overload]

    def converted(self, x: torch.Tensor) -> torch.Tensor:
        if x.dim() >= 4 and not self._on_device:
            return x.to(self._dtype, memory_format=self._layout)
        return x.to(self._dtype) if x.is_floating_point() else x

    def forward(self, *inputs: torch.Tensor) -> Any:
        result = self.module(*map(self.converted, inputs))
        return result if self._on_device else result.float()


def cuda_call(workload: Workload, compiled: bool = False) -> Callable[[], torch.Tensor]:
    """Replays a CUDA graph of the workload, with one copy of each input and of the result."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    module, inputs = workload.build()
    model: Any = _Converting(module, workload, inputs[0].dim())
    resident = [model.converted(x.cuda()) if workload.on_device else x.cuda() for x in inputs]
    if compiled:
        model = torch.compile(model, options={"freezing": True, "compile_threads": 1})
    results: list[torch.Tensor] = []
    has_mask = any(not each.is_floating_point() for each in inputs[1:2]) and inputs[0].dim() == 2
    with torch.no_grad(), nullcontext() if has_mask else as_if_eager():
        replay = as_cuda_graph(lambda: results.append(model(*resident)))

    def call(_keeps_weights: object = model) -> torch.Tensor:
        if workload.on_device:
            replay()
            torch.cuda.synchronize()
            return results[-1]
        for target, source in zip(resident, inputs, strict=True):
            target.copy_(source, non_blocking=True)
        replay()
        return results[-1].cpu()

    return call


def time_cuda(column: str, call: Callable[[], torch.Tensor], expected: Any) -> dict[str, float]:
    error = relative_error(call().cpu(), expected)
    return {f"{column}_ms": median_milliseconds(call), f"{column}_error": error}


def convert_for_ncnn(workload: Workload, built: Built, folder: Path) -> None:
    converter = importlib.util.find_spec("pnnx")
    module, inputs = built
    if (
        converter is None
        or converter.origin is None
        or workload.name not in COMMON_MODELS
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
