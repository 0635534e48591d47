"""Exports a small convolutional network, runs it on the GPU, and compares it with PyTorch."""

import logging
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import vkdelegate

TOLERANCE = 1e-4


def mnist_network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 14 * 14, 1024),
        nn.ReLU(),
        nn.Linear(1024, 10),
    ).eval()


def median_milliseconds(model: vkdelegate.Model, images: torch.Tensor) -> float:
    """Over about a second, which an idle GPU needs to raise its clock."""
    times: list[float] = []
    while sum(times) < 1 or len(times) < 3:
        start = time.perf_counter()
        model(images)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main() -> None:
    # Importing executorch and torchao prints notices that have nothing to do with this model.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)

    torch.manual_seed(0)
    network, images = mnist_network(), torch.randn(64, 1, 28, 28)
    with torch.no_grad():
        expected = network(images)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mnist.pte")
        vkdelegate.export(network, (images,), path)
        with vkdelegate.load(path) as model:
            error = (model(images) - expected).abs().max().item()
            print("model   MNIST CNN with random weights, batch 64, fp32")
            print(f"device  {model.device}")
            print(f"time    {median_milliseconds(model, images):.3f} ms a call")
            print(f"error   {error:.1e} at most, against PyTorch")
    if not error <= TOLERANCE:
        sys.exit(f"That error is above {TOLERANCE}. Please report it, with the device's name.")


if __name__ == "__main__":
    main()
