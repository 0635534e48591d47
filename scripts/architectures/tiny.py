"""A tiny seeded model of any architecture: its default configuration, with the sizes shrunk."""

from __future__ import annotations

import inspect
from dataclasses import fields
from typing import Any

import torch
import transformers

VOCABULARY, WINDOW = 300, 6
_MOST_PARAMETERS = 20_000_000

# The many names that configurations have for each size.
_NAMES = {
    1: """n_group topk_group num_expert_group first_k_dense_replace n_shared_experts
        num_kv_shared_layers""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads num_query_groups n_groups
        num_experts_per_tok num_experts_per_token moe_k moe_topk zero_expert_num
        linear_num_key_heads max_window_layers depth""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads
        num_experts n_routed_experts num_local_experts moe_num_experts patch_size""",
    WINDOW: """sliding_window sliding_window_size window_size attention_window_size""",
    8: """qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_n_heads
        mamba_num_heads time_step_rank mamba_dt_rank laurel_rank adapter_rank
        hidden_size_per_layer_input linear_value_head_dim""",
    12: "v_head_dim",
    16: """head_dim swa_head_dim global_head_dim qk_nope_head_dim kv_channels d_head dim_head
        linear_key_head_dim linear_head_dim mamba_d_head mamba_head_dim mamba_headdim kv_lora_rank
        q_lora_rank chunk_size mamba_chunk_size query_pre_attn_scalar image_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        router_hidden_size""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim
        embed_dim out_hidden_size lru_width input_embedding_size output_embedding_size""",
    96: """intermediate_size decoder_ffn_dim encoder_ffn_dim ffn_dim ffn_hidden_size dff dim_ff
        d_inner intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size""",
    128: "mamba_d_ssm",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size",
}
_SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers encoder_layers"
_BY_LAYER = ("layer_types", "layers_block_type", "mlp_layer_types")
_SETTINGS = {"initializer_range": 0.1, "is_decoder": True, "attn_logit_softcapping": 1.0}
_SETTINGS |= {"image_grid_pinpoints": [[16, 16]], "deepstack_visual_indexes": [0]}

# What those rules get wrong, by the type of the configuration.
_HYBRID = {"layer_types": ["conv", "full_attention", "conv"]}
_SPECIAL: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _HYBRID,
    "lfm2_moe": _HYBRID,
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": (32, 32)},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
}


def tiny_model(name: str, auto_class: Any, layers: int = 3, **settings: Any) -> Any:
    config = _shrunk(transformers.AutoConfig.for_model(name), layers, **settings)
    with torch.device("meta"):
        if (count := auto_class.from_config(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1 or not parameter.any():  # gains of 1 and zeros would hide mistakes
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def tiny_picture(model: Any) -> dict[str, torch.Tensor]:
    """What a processor would give, guessed from the names that the model takes."""
    vision, taken = model.config.vision_config, inspect.signature(model.forward).parameters
    if "image_grid_thw" in taken:  # a row for each patch
        width = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        return {"pixel_values": torch.randn(24, width), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    side = getattr(vision, "image_size", _SIZES["image_size"])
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
            settings[name] = _shrunk(value, layers)
        elif name in _BY_LAYER and value:
            settings[name] = (list(dict.fromkeys(value)) * layers)[:layers]
        elif name in _DEPTHS.split() and type(default) is int:
            settings[name] = layers
        elif name in _SETTINGS and value is not None:
            settings[name] = _SETTINGS[name]
        elif name in _SIZES and type(default) is int:
            settings[name] = min(default, _SIZES[name])
        elif name.endswith(("token_id", "token_index")) and value is not None:
            is_placeholder = name.startswith(("image", "video", "audio"))
            settings[name] = VOCABULARY - 1 - ("video" in name) if is_placeholder else 1
    if "kv_lora_rank" in settings:  # every head has its own keys there
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    if "mrope_section" in (rope := getattr(config, "rope_parameters", None) or {}) or (
        config.model_type.endswith(("_vl_text", "_vl_moe_text", "glm4v_text"))
    ):
        settings["rope_parameters"] = rope | {"mrope_section": [2, 3, 3]}
    return type(config)(**settings | _SPECIAL.get(config.model_type, {}) | given)
