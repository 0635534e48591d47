"""Times Fourier transforms with data on the GPU, beside PyTorch CUDA with and without a graph."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import vkdelegate
from benchmarks import peers, results
from benchmarks.timing import median_milliseconds, require_close


class _LogMel(torch.nn.Module):
    """Whisper's front end, with triangular filters of its size."""

    window: torch.Tensor
    filters: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        centres = torch.logspace(0, 2.3, 80)[:, None]
        filters = (1 - (torch.arange(201) - centres).abs() / (1 + centres / 16)).relu()
        self.register_buffer("filters", filters / filters.sum(1, keepdim=True))
        self.register_buffer("window", torch.hann_window(400))

    def forward(self, wave: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(wave, 400, 160, window=self.window, return_complex=True)
        levels = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8.0) + 4.0) / 4.0


class _Transform(torch.nn.Module):
    def forward(self, z: torch.Tensor) -> torch.Tensor:
        spectrum: torch.Tensor = torch.fft.fft(z)
        return spectrum


def _pairs(array: np.ndarray) -> np.ndarray:  # type: ignore[type-arg]
    return np.ascontiguousarray(array).view(np.float32)


def _to_completion(step: Callable[[], object]) -> float:
    return median_milliseconds(lambda: (step(), torch.cuda.synchronize()))


def measure(name: str, module: torch.nn.Module, x: torch.Tensor) -> results.Row:
    program = vkdelegate.export(module, x)
    assert program is not None
    with vkdelegate.load(program) as model:
        resident = model.to_device(x)
        found, expected = _pairs(model(resident).numpy()), _pairs(module(x).numpy())
        error = require_close(name, found, expected, 1e-5)
        row: results.Row = {"name": name, "device": model.device, "error": error}
        row["ms"] = median_milliseconds(lambda: model(resident))
    if torch.cuda.is_available():
        module, x = module.cuda(), x.cuda()
        row["cuda_eager_ms"] = _to_completion(lambda: module(x))
        row["cuda_graph_ms"] = _to_completion(peers.as_cuda_graph(lambda: module(x)))
    print(row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.spectra", description=__doc__)
    parser.add_argument("--seconds", type=int, default=30, help="of sound")
    parser.add_argument("--size", nargs=2, type=int, default=(4096, 1024), metavar=("ROWS", "N"))
    parser.add_argument("--json", type=Path, default=results.PATH)
    options = parser.parse_args()
    torch.manual_seed(0)
    wave, z = torch.randn(16000 * options.seconds), torch.randn(options.size, dtype=torch.cfloat)
    rows = [
        measure(f"Whisper's log-mel, {options.seconds} s", _LogMel(), wave),
        measure("{:,} complex FFTs of {:,}".format(*options.size), _Transform(), z),
    ]
    results.save(options.json, "spectra", rows)


if __name__ == "__main__":
    main()
