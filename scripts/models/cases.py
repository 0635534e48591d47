"""Each model in two sizes: the real one, and a small seeded one that needs no download."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import nn
from torch.export import Dim

from scripts.models.mobilenet_v3 import LARGE, mobilenet_v3

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Running inference on a GPU can speed up a deep learning model.",
    "The recipe calls for two eggs and a cup of flour.",
    "The train to Lisbon leaves at half past nine, unless the strike goes on for another week.",
    "Hello.",
]
_SMALL_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


@dataclass(frozen=True)
class Case:
    """Each call is a dict of keyword arguments. The first is the example for export."""

    module: nn.Module
    calls: list[dict[str, Any]]
    dynamic_shapes: dict[str, Any] | None = None


def resnet(small: bool) -> Case:
    if not small:
        model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        return Case(model, [{"pixel_values": torch.randn(1, 3, 224, 224)}])
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=10)
    return _calibrated(hf.ResNetForImageClassification(config), "pixel_values", 32)


def vit(small: bool) -> Case:
    if small:
        config = hf.ViTConfig(image_size=32, patch_size=8, num_labels=10, **_SMALL_ENCODER)
        model = hf.ViTForImageClassification(config)
    else:
        model = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    side = model.config.image_size
    return Case(model, [{"pixel_values": torch.randn(1, 3, side, side)}])


def gpt2(small: bool) -> Case:
    if small:
        config = hf.GPT2Config(vocab_size=99, n_positions=40, n_embd=32, n_layer=1, n_head=2)
        model = hf.GPT2LMHeadModel(config)
    else:
        model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    longest, words = model.config.n_positions, model.config.vocab_size
    # torch.export cannot return the cache, which is no tensor.
    calls = [
        {"input_ids": torch.randint(words, (1, length)), "use_cache": False}
        for length in (12, 1, longest, 37)
    ]
    length = Dim("length", min=1, max=longest)
    return Case(model, calls, {"input_ids": {1: length}, "use_cache": None})


def whisper_encoder(small: bool) -> Case:
    if small:
        config = hf.WhisperConfig(
            d_model=24, encoder_layers=1, encoder_ffn_dim=48, max_source_positions=25
        )
        encoder = hf.WhisperModel(config).encoder
    else:
        encoder = hf.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    shape = 1, encoder.config.num_mel_bins, 2 * encoder.config.max_source_positions
    return Case(encoder, [{"input_features": torch.rand(shape) * 2 - 1}])


def minilm(small: bool) -> Case:
    if small:
        config = hf.BertConfig(vocab_size=99, max_position_embeddings=40, **_SMALL_ENCODER)
        model = hf.BertModel(config)
        first = _padded_tokens(model, 3, 9)
    else:
        model = hf.AutoModel.from_pretrained(MINILM)
        tokens = hf.AutoTokenizer.from_pretrained(MINILM)(
            SENTENCES, padding=True, return_tensors="pt"
        )
        first = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    longest = model.config.max_position_embeddings
    others = [_padded_tokens(model, *shape) for shape in ((1, 1), (2, longest), (16, 7))]
    sizes = {0: Dim("batch", min=1, max=16), 1: Dim("length", min=1, max=longest)}
    return Case(model, [first, *others], dict.fromkeys(first, sizes))


def mobilenet_v2(small: bool) -> Case:
    config = hf.MobileNetV2Config(depth_multiplier=0.25 if small else 1.0, num_labels=1000)
    model = hf.MobileNetV2ForImageClassification(config)
    if small:
        body = model.mobilenet_v2
        body.layer = body.layer[:2]
        body.conv_1x1.convolution = nn.Conv2d(8, 1280, 1, bias=False)
    return _calibrated(model, "pixel_values", 32 if small else 224)


def mobilenet_v3_large(small: bool) -> Case:
    model = mobilenet_v3([LARGE[0], LARGE[3], LARGE[6]], 10) if small else mobilenet_v3()
    return _calibrated(model, "input", 32 if small else 224)


def lstm(small: bool) -> Case:
    length, features, hidden = (5, 6, 8) if small else (64, 128, 256)
    model = nn.LSTM(features, hidden, num_layers=2, batch_first=True, bidirectional=True)
    return Case(model, [{"input": torch.randn(4, length, features)}])


def _padded_tokens(model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    lengths = torch.linspace(length, 1, batch).long()
    return {
        "input_ids": torch.randint(model.config.vocab_size, (batch, length)),
        "attention_mask": (torch.arange(length) < lengths[:, None]).long(),
    }


def _calibrated(model: nn.Module, argument: str, side: int) -> Case:
    """Untrained batch norms let activations vanish, after which any answer would match."""
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = None
        norm.weight.uniform_(0.25, 0.75)
        norm.bias.uniform_(0.25, 0.75)
    model.train()(torch.randn(4, 3, side, side))
    return Case(model, [{argument: torch.randn(1, 3, side, side)}])


CASES: dict[str, Callable[[bool], Case]] = {
    "resnet-50": resnet,
    "vit-b16": vit,
    "distilgpt2": gpt2,
    "whisper-tiny-encoder": whisper_encoder,
    "minilm": minilm,
    "mobilenet-v2": mobilenet_v2,
    "mobilenet-v3": mobilenet_v3_large,
    "lstm": lstm,
}


@torch.no_grad()
def build(name: str, *, small: bool = False) -> Case:
    torch.manual_seed(0)
    case = CASES[name](small)
    case.module.eval()
    return case
