"""The networks of Stable Diffusion 2.1, with seeded weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from benchmarks.workloads import Built, Function, Workload

UNET = {
    "sample_size": 96,
    "block_out_channels": (320, 640, 1280, 1280),
    "attention_head_dim": (5, 10, 20, 20),  # despite its name, the number of heads
    "cross_attention_dim": 1024,
    "use_linear_projection": True,
}
VAE = {
    "sample_size": 768,
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}


def unet() -> Built:
    from diffusers import UNet2DConditionModel

    def predict(inner: nn.Module, *inputs: torch.Tensor) -> Any:
        return inner(*inputs).sample

    inputs = torch.randn(2, 4, 96, 96), torch.tensor([999]), torch.randn(2, 64, 1024)
    return Function(predict, UNet2DConditionModel(**UNET)), inputs


def vae_decoder() -> Built:
    from diffusers import AutoencoderKL

    def decode(inner: Any, latents: torch.Tensor) -> Any:
        return inner.decode(latents).sample

    return Function(decode, AutoencoderKL(**VAE)), (torch.randn(1, 4, 64, 64),)


WORKLOADS = [Workload("SD 2.1 UNet step", unet), Workload("SD 2.1 VAE decoder", vae_decoder)]
