"""A tiny seeded model of any architecture: its default configuration, with the sizes shrunk."""

from __future__ import annotations

import inspect
from dataclasses import fields
from typing import Any

import torch
import transformers

from scripts.architectures.sizes import (
    BY_LAYER,
    DEPTHS,
    JOINED,
    SETTINGS,
    SIZES,
    SPECIAL,
    VOCABULARY,
)

KINDS = {
    "causal": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "speech": transformers.AutoModelForSpeechSeq2Seq,
    "pictures": transformers.AutoModelForImageTextToText,
}
_MOST_PARAMETERS = 40_000_000


def names_of(kind: str) -> list[str]:
    return list(KINDS[kind]._model_mapping._model_mapping)


def tiny_model(name: str, auto_class: Any, layers: int = 3, **settings: Any) -> Any:
    parts = {part: transformers.AutoConfig.for_model(each) for part, each in JOINED.get(name, ())}
    usual = transformers.AutoConfig.for_model(name, **{n: c.to_dict() for n, c in parts.items()})
    config = _shrunk(usual, layers, **settings)
    with torch.device("meta"):
        if (count := auto_class.from_config(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1 or not parameter.any():  # gains of 1 and zeros would hide mistakes
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def tiny_media(model: Any) -> dict[str, torch.Tensor]:
    """What a processor would give, guessed from the names that the model takes.

    It raises if the model's own tower does not take that.
    """
    sees = "pixel_values" in inspect.signature(model.forward).parameters
    inputs, getter = (_picture(model), "image") if sees else (_sound(model), "audio")
    for owner in (model.base_model, model):
        if hasattr(owner, f"get_{getter}_features"):
            getattr(owner, f"get_{getter}_features")(**inputs)
            break
    return inputs


def _sound(model: Any) -> dict[str, torch.Tensor]:
    taken = inspect.signature(model.forward).parameters
    audio = getattr(model.config, "audio_config", None) or model.config.encoder_config
    frames = 2 * getattr(audio, "max_source_positions", 100)
    if hasattr(audio, "input_dim"):
        return {"input_features": torch.randn(1, frames, audio.input_dim)}
    masks = {"input_features_mask", "feature_attention_mask"} & taken.keys()
    whole = {name: torch.ones(1, frames, dtype=torch.int64) for name in masks}
    return {"input_features": torch.randn(1, audio.num_mel_bins, frames)} | whole


def _picture(model: Any) -> dict[str, torch.Tensor]:
    vision, taken = model.config.vision_config, inspect.signature(model.forward).parameters
    if "image_grid_thw" in taken:  # a row for each patch
        width = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        return {"pixel_values": torch.randn(24, width), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    if "spatial_shapes" in taken:  # a row for each patch, and room for padding
        patches = torch.randn(1, 24, 3 * vision.patch_size**2)
        shapes, mask = torch.tensor([[4, 6]]), torch.ones(1, 24, dtype=torch.int64)
        return {"pixel_values": patches, "spatial_shapes": shapes, "pixel_attention_mask": mask}
    side = SIZES["image_size"]
    sizes = {"image_sizes": torch.tensor([[side, side]])}
    if hasattr(model.config, "image_grid_pinpoints"):  # the whole picture, and its one tile
        return {"pixel_values": torch.randn(1, 2, 3, side, side)} | sizes
    is_in_tiles = "pixel_attention_mask" in taken
    pixels = {"pixel_values": torch.randn(*[1] * is_in_tiles, 1, 3, side, side)}
    return pixels | sizes if vision.model_type == "pixtral" else pixels


def _shrunk(config: Any, layers: int, **given: Any) -> Any:
    settings: dict[str, Any] = {}
    for name, default in ((each.name, each.default) for each in fields(config)):
        value = vars(config).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            role = {"is_decoder": name == "decoder", "add_cross_attention": name == "decoder"}
            settings[name] = _shrunk(value, layers, **role if config.model_type in JOINED else {})
        elif name in BY_LAYER and value:
            settings[name] = (list(dict.fromkeys(value)) * layers)[:layers]
        elif name in DEPTHS.split() and type(default) is int:
            settings[name] = layers
        elif name == "is_decoder" and not config.is_encoder_decoder:
            settings[name] = True
        elif name in SETTINGS and value is not None:
            settings[name] = SETTINGS[name]
        elif name in SIZES and type(default) is int:
            settings[name] = min(default, SIZES[name])
        elif name.endswith(("token_id", "token_index")) and value is not None:
            is_placeholder = name.startswith(("image_token", "video_token", "audio_token"))
            settings[name] = VOCABULARY - 1 - ("video" in name) if is_placeholder else 1
    if "kv_lora_rank" in settings:  # every head has its own keys there
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    if "mrope_section" in (rope := getattr(config, "rope_parameters", None) or {}) or (
        config.model_type.endswith(
            ("_vl_text", "_vl_moe_text", "glm4v_text", "glm_ocr_text", "5_omni_text")
        )
    ):
        settings["rope_parameters"] = rope | {"mrope_section": [2, 3, 3]}
    return type(config)(**settings | SPECIAL.get(config.model_type, {}) | given)
