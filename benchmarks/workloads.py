"""What the benchmark runs. Weights and inputs are seeded, so nothing is downloaded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks import networks
from benchmarks.networks import Built, Function, classifier, minilm, mnist, vit


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[], Built]
    precision: str = "fp16"
    on_device: bool = False  # otherwise it is timed from host input to host output
    flops: float = 0
    moved_bytes: float = 0
    dynamic_shapes: Any = None

    @property
    def key(self) -> str:
        return f"{self.name} {self.precision}"

    @property
    def is_a_kind_of_model(self) -> bool:
        return self.name in MODELS and self.precision == "fp16"

    def build(self) -> Built:
        torch.manual_seed(0)
        with torch.no_grad():
            module, inputs = self.make()
        return module.eval().requires_grad_(False), inputs


def function_of(
    function: Callable[..., torch.Tensor], *shapes: tuple[int, ...], half: bool = False
) -> Callable[[], Built]:
    dtype = torch.float16 if half else torch.float32
    return lambda: (
        Function(function),
        tuple(torch.rand(shape).sub_(0.5).mul_(3).to(dtype) for shape in shapes),
    )


def chain(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    for _ in range(50):
        x = (x + y) * 0.9
    return x


def wide_convolution() -> Built:
    def channels_last(inner: nn.Module, image: torch.Tensor) -> Any:
        return inner(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    convolution = nn.Conv2d(1281, 1281, 3, 2, bias=False).half()
    return Function(channels_last, convolution), (torch.randn(2, 35, 35, 1281).half(),)


MODELS: dict[str, Callable[[], Built]] = {  # one of each kind
    "ResNet-18": partial(classifier, "resnet18"),
    "ResNet-50": partial(classifier, "resnet50"),
    "ResNeXt-50": partial(classifier, "resnext50_32x4d"),
    "MobileNetV2": partial(classifier, "mobilenet_v2"),
    "EfficientNet-B0": partial(classifier, "efficientnet_b0"),
    "ConvNeXt-T": partial(classifier, "convnext_tiny"),
    "DenseNet-121": partial(classifier, "densenet121"),
    "Swin-T": partial(classifier, "swin_t"),
    "ViT-B/16": vit,
    "MiniLM-L6": minilm,
    "BERT-base": partial(networks.bert, 8, 384),
    "Whisper-base encoder": networks.whisper_encoder,
    "wav2vec2-base": networks.wav2vec2,
    "R3D-18": networks.video_classifier,
    "LSTM": networks.lstm,
    "Upscaler": networks.upscaler,
    "U-Net": networks.unet,
}
COMMON_MODELS = ("ResNet-18", "ResNet-50", "MobileNetV2", "MiniLM-L6", "ViT-B/16")
_SQUARE, _LARGE, _HEADS = (4096, 4096), (8192, 16384), (1, 20, 4096, 64)
_ANY_LENGTH = {1: torch.export.Dim("tokens", max=512)}
_attention = partial(nn.functional.scaled_dot_product_attention, scale=0.125)

WORKLOADS = [
    *[Workload(name, make) for name, make in MODELS.items()],
    *[Workload(name, MODELS[name], "fp32") for name in COMMON_MODELS],
    Workload("MiniLM-L6, dynamic length", minilm, dynamic_shapes=((_ANY_LENGTH,) * 2,)),
    Workload("MNIST CNN, batch 64", mnist),
    Workload("100 chained add/mul", function_of(chain, (32, 32), (32, 32))),
    Workload("One operator", function_of(torch.add, (32, 32), (32, 32)), "fp32"),
    Workload("ResNet-50, batch 32", partial(classifier, "resnet50", 32)),
    Workload("ViT-B/16, batch 32", partial(vit, 32)),
    Workload(
        "Matmul 4096", function_of(torch.mm, _SQUARE, _SQUARE, half=True), "fp16", True, 2 * 4096**3
    ),
    Workload("Matmul 4096", function_of(torch.mm, _SQUARE, _SQUARE), "fp32", True, 2 * 4096**3),
    Workload(
        "Attention 20x4096x64",
        function_of(_attention, *[_HEADS] * 3, half=True),
        "fp16",
        True,
        80 * 4096**2 * 64,
    ),
    Workload("Convolution 1281", wide_convolution, "fp16", True, 2 * 578 * 9 * 1281**2),
    Workload("Add", function_of(torch.add, _LARGE, _LARGE), "fp32", True, moved_bytes=12 << 27),
    Workload(
        "Transpose",
        function_of(lambda x: x.t().contiguous(), _LARGE),
        "fp32",
        True,
        moved_bytes=8 << 27,
    ),
]
