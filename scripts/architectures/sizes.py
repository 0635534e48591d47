"""What makes a configuration of transformers tiny."""

from __future__ import annotations

from typing import Any

VOCABULARY, WINDOW = 300, 6

# The many names that configurations have for each size.
_NAMES = {
    1: """n_group topk_group num_expert_group first_k_dense_replace n_shared_experts
        num_kv_shared_layers""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads num_query_groups n_groups
        num_experts_per_tok num_experts_per_token moe_k moe_topk zero_expert_num
        linear_num_key_heads max_window_layers depth
        encoder_sparse_step decoder_sparse_step""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads
        num_experts n_routed_experts num_local_experts moe_num_experts patch_size
        speech_encoder_attention_heads num_sliding_attention_heads""",
    WINDOW: """sliding_window sliding_window_size window_size attention_window_size""",
    8: """qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_n_heads
        mamba_num_heads time_step_rank mamba_dt_rank laurel_rank adapter_rank
        hidden_size_per_layer_input linear_value_head_dim""",
    12: "v_head_dim",
    16: """head_dim swa_head_dim global_head_dim qk_nope_head_dim kv_channels d_head dim_head
        linear_key_head_dim linear_head_dim mamba_d_head mamba_head_dim mamba_headdim kv_lora_rank
        q_lora_rank chunk_size mamba_chunk_size query_pre_attn_scalar image_size d_kv
        codebook_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        router_hidden_size base_channels latent_channels downsample_hidden_size moe_hidden_size
        share_expert_dim subsampling_conv_channels""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim
        embed_dim out_hidden_size lru_width input_embedding_size output_embedding_size hidden_dim
        text_hidden_size encoder_hidden_size projection_dim image_token_embed_dim audio_hidden_size
        adapter_in_dim adapter_out_dim adapter_input_size codebook_dim projector_hidden_size
        projector_input_dim projector_output_dim vision_output_dim hidden_size_global""",
    96: """intermediate_size decoder_ffn_dim encoder_ffn_dim ffn_dim ffn_hidden_size dff dim_ff
        d_inner intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size d_ff speech_encoder_intermediate_size""",
    20: "max_source_positions",
    128: "mamba_d_ssm",
    VOCABULARY: """vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size
        encoder_hash_byte_group_vocab num_embeddings src_vocab_size tgt_vocab_size""",
}
SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
DEPTHS = """num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers encoder_layers
    num_decoder_layers num_encoder_layers encoder_num_hidden_layers speech_encoder_layers"""
BY_LAYER = ("layer_types", "layers_block_type", "mlp_layer_types")
SETTINGS = {"initializer_range": 0.1, "attn_logit_softcapping": 1.0}
SETTINGS |= {"image_grid_pinpoints": [[16, 16]], "deepstack_visual_indexes": [0]}

# What those rules get wrong, by the type of the configuration.
JOINED = {
    "encoder-decoder": [("encoder", "bert"), ("decoder", "gpt2")],
    "speech-encoder-decoder": [("encoder", "wav2vec2"), ("decoder", "bert")],
    "vision-encoder-decoder": [("encoder", "vit"), ("decoder", "trocr")],
}
_HYBRID = {"layer_types": ["conv", "full_attention", "conv"]}
_HEADS = {"num_key_value_heads": 2, "head_dim": 16}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_MOLMO = {"vision_feature_layer": [1, 2]}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_VOCABULARY_MAP = {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": 2}}
SPECIAL: dict[str, dict[str, Any]] = {
    "apertus1p5": {"image_token_offset": 100, "audio_token_offset": 116},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "chameleon": _VOCABULARY_MAP,
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "deepseek_ocr2_text": {
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "num_experts_per_tok": 2,
    },
    "dots3_note_text": {"index_n_heads": 2, "index_head_dim": 16},
    "emu3": _VOCABULARY_MAP,
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [32, 16],
        "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]},
    },
    "exaone4_5_vision": {"window_size": 16},
    "florence_vision": {"embed_dim": (32, 32, 32, 32), "depths": (1, 1, 1, 1)},
    "gemma3": {"mm_tokens_per_image": 4},
    "glm4v_moe_text": {
        "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    },
    "glmasr_encoder": {"intermediate_size": 256},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
        "spatial_target_layers": [1],
    },
    "granite_speech": {"window_size": 10},
    "granite_speech_plus": {"window_size": 10},
    "granite_speech_encoder": {"context_size": 10},
    "hunyuan_vl_text": _HEADS,
    "hy_v4_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "internvl_vision": {"image_size": 16, "patch_size": 4},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1, 2], "index_num_heads": 1},
    "llama4_vision_model": {"intermediate_size": 256},
    "molmo2_adapter": _MOLMO,
    "molmo3_adapter": _MOLMO,
    "moonshine_streaming": _HEADS,
    "moshi": {"audio_vocab_size": 16},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": (8, 8, 8, 8)},
    "ovis2": {"visual_indicator_token_ids": [2, 3, 4, 5, 6]},
    "ovis2_5_vision": {"window_size": 16},
    "qwen2_5_omni_vision_encoder": {"window_size": 16},
    "qwen2_5_vl_vision": {"window_size": 16, "fullatt_block_indexes": [1]},
    "qwen3_asr_encoder": {"output_dim": 64},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "speech_to_text": {"max_source_positions": 6000},
    "step3p5": {"sliding_window": WINDOW},
    "vipllava": {"vision_feature_layer": [-2, -1]},
    "voxtral": {"audio_token_id": VOCABULARY - 1},
    "voxtral_encoder": {"intermediate_size": 256},
    "bamba": {"attn_layer_indices": [1]},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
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
