"""The networks that the benchmark runs, each with its example inputs. The weights are seeded."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, tuple[Tensor, ...]]


class Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor], inner: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs) if self.inner is None else self.function(self.inner, *inputs)


def _with_statistics(model: nn.Module, batch: Tensor) -> nn.Module:
    """Untrained batch norms let activations vanish or explode, so this gives them real ones."""
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d | nn.BatchNorm3d)]
    for norm in norms:
        norm.momentum = None
        norm.weight.uniform_(0.25, 0.75)
        norm.bias.uniform_(0.25, 0.75)
    if norms:
        model.train()(batch)
    return model


def classifier(name: str, batch: int = 1) -> Built:
    import torchvision

    model = _with_statistics(getattr(torchvision.models, name)(), torch.randn(4, 3, 224, 224))
    for key, scales in model.named_parameters():
        if key.endswith("layer_scale"):  # they start so small that a wrong block would not show
            scales.fill_(0.5)
    return model, (torch.randn(batch, 3, 224, 224),)


def video_classifier() -> Built:
    import torchvision

    model = _with_statistics(torchvision.models.video.r3d_18(), torch.randn(2, 3, 8, 56, 56))
    return model, (torch.randn(1, 3, 16, 112, 112),)


def vit(batch: int = 1) -> Built:
    from transformers import ViTConfig, ViTForImageClassification

    model = ViTForImageClassification(ViTConfig(num_labels=1000))
    image = torch.randn(batch, 3, 224, 224)
    return Function(lambda inner, image: inner(image).logits, model), (image,)


def _last_states(inner: nn.Module, *inputs: Tensor) -> Any:
    return inner(*inputs).last_hidden_state


def bert(batch: int, length: int, **sizes: int) -> Built:
    from transformers import BertConfig, BertModel

    config = BertConfig(**sizes)
    tokens = torch.randint(config.vocab_size, (batch, length))
    mask = (torch.arange(length) < length - 8).long().repeat(batch, 1)
    return Function(_last_states, BertModel(config, add_pooling_layer=False)), (tokens, mask)


def minilm() -> Built:
    return bert(1, 128, hidden_size=384, num_hidden_layers=6, intermediate_size=1536)


def whisper_encoder() -> Built:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(
        d_model=512, encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048
    )
    return Function(_last_states, WhisperEncoder(config)), (torch.randn(1, 80, 3000),)


def wav2vec2() -> Built:
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    return Function(_last_states, Wav2Vec2Model(Wav2Vec2Config())), (torch.randn(1, 80_000),)


def lstm() -> Built:
    model = nn.LSTM(256, 512, num_layers=2, batch_first=True)
    return Function(lambda inner, x: inner(x)[0], model), (torch.randn(1, 100, 256),)


def upscaler() -> Built:
    def upscale(inner: nn.Module, image: Tensor) -> Any:
        return inner(image) + nn.functional.interpolate(image, scale_factor=2.0)

    layers: list[nn.Module] = []
    for inputs in (3, *[64] * 16):
        layers += nn.Conv2d(inputs, 64, 3, padding=1), nn.PReLU(64)
        nn.init.kaiming_normal_(layers[-2].weight, a=0.25)
    model = nn.Sequential(*layers, nn.Conv2d(64, 12, 3, padding=1), nn.PixelShuffle(2))
    return Function(upscale, model), (torch.rand(1, 3, 360, 640),)


class _UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        narrowing = list(pairwise(reversed(widths)))
        self.down = nn.ModuleList(self._block(*pair) for pair in pairwise((3, *widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in narrowing)
        self.up = nn.ModuleList(self._block(*pair) for pair in narrowing)
        self.head = nn.Conv2d(widths[0], 1, 1)

    @staticmethod
    def _block(inputs: int, width: int) -> nn.Module:
        layers = [
            (nn.Conv2d(each, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
            for each in (inputs, width)
        ]
        return nn.Sequential(*layers[0], *layers[1])

    def forward(self, x: Tensor) -> Any:
        skips = []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for enlarge, block, skip in zip(self.enlarge, self.up, reversed(skips[:-1])):
            x = block(torch.cat([enlarge(x), skip], 1))
        return self.head(x)


def unet() -> Built:
    return _with_statistics(_UNet(), torch.randn(2, 3, 128, 128)), (torch.randn(1, 3, 512, 512),)


def mnist() -> Built:
    first, second = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
    head = nn.MaxPool2d(2), nn.Flatten(), nn.Linear(6272, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), *head), (torch.randn(64, 1, 28, 28),)
