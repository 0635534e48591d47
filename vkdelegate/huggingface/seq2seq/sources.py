"""What a model's encoder reads: tokens, sound or an image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from vkdelegate.api.encoding import MASK, TOKENS
from vkdelegate.errors import ExportError
from vkdelegate.huggingface.attention import unsupported
from vkdelegate.huggingface.lengths import check_length, most_positions
from vkdelegate.huggingface.trial import COMMON_TOKENS, trying

LENGTH = "source"  # the name of the dynamic size of a text
_EXAMPLE_TOKENS, _USUAL_TOKENS = 24, 1024
_FRAMES_A_SECOND, _SAMPLES_A_SECOND, _USUAL_SECONDS = 100, 16_000, 30
_FEWEST_SECONDS = 0.1  # convolutions leave nothing of less
_FEWEST_SPARE = 3  # lengths above the shortest, so that the example need not be a special one


@dataclass(frozen=True)
class Source:
    """Where the length varies, it is the second dimension of every input."""

    example: dict[str, Tensor]
    lengths: range | None = None

    @property
    def dynamic_shapes(self) -> dict[str, Any] | None:
        if self.lengths is None:
            return None
        bounds = {"min": self.lengths[0], "max": self.lengths[-1]}
        # torch refuses a named size unless it can prove every guard, and after a strided
        # convolution it cannot. The file checks the guards of an unnamed one.
        length = Dim(LENGTH, **bounds) if TOKENS in self.example else Dim.DYNAMIC(**bounds)
        return {name: {1: length} for name in self.example}


@trying()
def source_of(model: Any, longest: int | None) -> Source:
    """`longest` is the caller's `source_context`."""
    encoder = model.get_encoder()
    config = getattr(encoder, "config", model.config)
    name, random = getattr(encoder, "main_input_name", TOKENS), torch.Generator().manual_seed(0)
    name = model.main_input_name if name == TOKENS else name

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(model.dtype)

    if name == TOKENS:
        lengths = _lengths(1, longest, _USUAL_TOKENS, most_positions(config, "encoder"))
        words = min(model.get_input_embeddings().weight.shape[0], COMMON_TOKENS)
        tokens = torch.randint(words, (1, min(_EXAMPLE_TOKENS, lengths[-1])), generator=random)
        return Source({TOKENS: tokens, MASK: torch.ones_like(tokens)}, lengths)
    if name == "input_values":
        lengths = _sound_lengths(_SAMPLES_A_SECOND, longest)
        return Source({name: noise(1, min(_SAMPLES_A_SECOND, lengths[-1]))}, lengths)
    if name == "input_features" and (bands := _bands(config)):
        lengths = _sound_lengths(_FRAMES_A_SECOND, longest)
        return Source({name: noise(1, min(_FRAMES_A_SECOND, lengths[-1]), bands)}, lengths)
    if name == "input_features" and config.model_type == "whisper":
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
    elif name == "pixel_values" and (size := getattr(config, "image_size", None)):
        shape = (config.num_channels, *([size, size] if isinstance(size, int) else size))
    else:
        raise unsupported(f"the shape of its encoder's {name} is not known")
    if longest is not None:
        raise ExportError(f"This model's {name} have one size. Leave out source_context.")
    return Source({name: noise(1, *shape)})


def _bands(config: Any) -> int | None:
    if hasattr(config, "input_feat_per_channel"):
        return int(config.input_feat_per_channel * config.input_channels)
    if config.model_type == "whisper":  # its frames come last, and are always as many
        return None
    return getattr(config, "feature_projection_input_dim", getattr(config, "num_mel_bins", None))


def _sound_lengths(rate: int, longest: int | None) -> range:
    return _lengths(int(_FEWEST_SECONDS * rate), longest, _USUAL_SECONDS * rate, None)


def _lengths(fewest: int, longest: int | None, usual: int, limit: int | None) -> range:
    if longest is None:
        longest = min(usual, limit or usual)
    check_length("source_context", longest, fewest + _FEWEST_SPARE, limit)
    return range(fewest, longest + 1)
