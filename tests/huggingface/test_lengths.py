"""Models whose behaviour changes with the length are right at every length, or refused."""

import pytest
import torch
import transformers
from language_models import HEADS, SIZES, assert_continues_like

import vkdelegate
from vkdelegate.api.slots import parts
from vkdelegate.huggingface import trial
from vkdelegate.huggingface.modules import copy_sharing_tensors

TINY = SIZES | HEADS | {"num_hidden_layers": 1, "pad_token_id": 0, "eos_token_id": 2}
TOKENS = list(range(5, 1100, 37))


def build(config):
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def with_longrope(switch):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    return build(
        transformers.Phi3Config(
            **TINY,
            max_position_embeddings=8192,
            original_max_position_embeddings=switch,
            rope_parameters=rope,
        )
    )


def llama4(**options):
    experts = {"moe_layers": [], "intermediate_size_mlp": 32, "head_dim": 16}
    return build(transformers.Llama4TextConfig(**TINY, **experts, **options))


@torch.no_grad()
def layout(model, context):
    return trial.cache_layout(copy_sharing_tensors(model), context)


@pytest.mark.whole_model
def test_longrope_is_right_on_both_sides_of_its_switch_and_across_it():
    model = with_longrope(9)
    frequencies = model.model.rotary_emb.inv_freq.clone()
    with vkdelegate.load(vkdelegate.export_causal_lm(model, context=16)) as loaded:
        assert torch.equal(model.model.rotary_emb.inv_freq, frequencies)
        for length, count in ((14, 2), (8, 4), (10, 1), (2, 1)):
            assert_continues_like(model, loaded, TOKENS[:length], count)


def test_a_part_that_passes_the_switch_comes_first():
    assert list(parts(0, 4200, 4096)) == [(0, 4097), (4072, 4200)]
    assert list(parts(4096, 4097, 4096)) == [(0, 4097)]
    assert list(parts(4097, 4098, 4096)) == [(4097, 4098)]
    assert list(parts(0, 600, 4096)) == [(0, 512), (472, 600)]


@pytest.mark.whole_model
def test_dynamic_rope_windows_and_a_vision_tower():
    ropes = {
        "full_attention": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
    text = TINY | {"num_hidden_layers": 2, "head_dim": 16, "max_position_embeddings": 12}
    text |= {"layer_types": list(ropes), "rope_parameters": ropes, "sliding_window": 3}
    vision = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}
    model = build(transformers.Gemma3Config(text_config=text, vision_config=vision))
    model(torch.tensor([TOKENS]))  # this leaves the frequencies of a longer text behind
    with pytest.raises(vkdelegate.ExportError, match="from 2 to 12"):
        vkdelegate.export_causal_lm(model, context=13)
    with pytest.warns(UserWarning, match="vision layers are left out"):
        program = vkdelegate.export_causal_lm(model, context=12)
    with vkdelegate.load(program) as loaded:
        assert_continues_like(model, loaded, TOKENS[:8], 5)


def test_what_changes_far_beyond_the_trials_tokens_is_found():
    assert layout(with_longrope(4096), 8192).switch == 4096
    assert layout(with_longrope(4096).bfloat16(), 4097).switch == 4096
    assert layout(with_longrope(4096), 4096).switch is None
    in_mask_only = build(transformers.PhimoeConfig(**TINY, sliding_window=3000))
    assert layout(in_mask_only, 4096).windows == [3000]
    assert layout(in_mask_only, 3000).windows == [None]


def counting_by_itself():
    """From its 21st token on, it scales by the place in the call instead of by the position."""
    model = build(transformers.LlamaConfig(**TINY))
    model.model.layers[0].self_attn.q_proj.register_forward_hook(
        lambda _, inputs, query: query * (1 + torch.arange(query.shape[1])[:, None] // 20)
    )
    return model


def stretching():
    """Past 2,000 tokens, every new length has other frequencies."""
    model = build(transformers.LlamaConfig(**TINY, max_position_embeddings=4096))

    def stretch(_, args, kwargs):
        positions = kwargs["position_ids"]
        return args, {"position_ids": positions / ((positions.max() + 1) / 2000).clamp(min=1)}

    model.model.rotary_emb.register_forward_pre_hook(stretch, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("make", "longest", "reason"),
    [
        (lambda: llama4(attention_chunk_size=3000), 3000, "its mask"),
        (lambda: llama4(no_rope_layers=[0], floor_scale=3000), 2999, "scales queries"),
        (counting_by_itself, 20, "all that it remembers"),
        (stretching, 2001, "change with the length"),
    ],
)
def test_a_refusal_names_the_largest_context_that_is_right(make, longest, reason):
    model = make()
    context = min(model.config.max_position_embeddings, 4096)
    with pytest.raises(vkdelegate.ExportError, match=f"{reason}.* context={longest} "):
        vkdelegate.export_causal_lm(model, context=context)
    assert layout(model, longest).windows == [None]


def test_attention_that_looks_ahead_is_refused():
    with pytest.raises(vkdelegate.ExportError, match="neither causal"):
        vkdelegate.export_causal_lm(build(transformers.LlamaConfig(**TINY, is_causal=False)))
