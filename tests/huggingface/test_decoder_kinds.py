"""Decoders whose layers are more than plain attention."""

import numpy as np
import pytest
import torch
import transformers
from exporting import Exported
from language_models import assert_continues_like

import vkdelegate
from scripts.architectures.sizes import WINDOW
from scripts.architectures.tiny import tiny_model
from scripts.architectures.verdicts import verdict
from vkdelegate.api import slots
from vkdelegate.api.inspector import Inspector
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Role
from vkdelegate.huggingface.causal import tried

TEXT = list(range(5, 300, 23))


def build(name, **settings):
    return tiny_model(name, transformers.AutoModelForCausalLM, **settings)


def with_layers(name, *kinds):
    return build(name, layers=len(kinds), layer_types=list(kinds))


@pytest.fixture
def short_parts(monkeypatch):
    monkeypatch.setattr(slots, "_MOST_TOKENS_AT_ONCE", 2)


@pytest.mark.whole_model
@pytest.mark.parametrize(
    "described",
    [
        ("gemma2", "sliding_attention"),
        ("gpt_oss", "sliding_attention"),
        ("qwen3_5_text", "linear_attention", "full_attention"),
    ],
    ids=lambda described: described[0],
)
def test_it_continues_like_transformers(described, short_parts):
    model = with_layers(*described)
    with vkdelegate.load(vkdelegate.export_causal_lm(model, context=16)) as loaded:
        assert_continues_like(model, loaded, TEXT[: WINDOW + 3], 2)  # the prompt passes the window
        assert_continues_like(model, loaded, TEXT[-1:], WINDOW + 2)  # and here the answer does


@pytest.mark.whole_model
def test_recurrent_memory_only_goes_forward(short_parts):
    model = build("mamba", layers=1)
    exported = Exported(vkdelegate.export_causal_lm(model, context=16, precision="fp16"))
    held = exported.held(Role.STATE) | exported.held()
    assert held["memory1"].stored_type is DType.FLOAT32
    assert held["model.backbone.layers.0.mixer.out_proj.weight"].stored_type is DType.FLOAT16
    with exported.load() as loaded:
        for prompt in (TEXT[:7], TEXT[:5], TEXT[:1]):
            assert_continues_like(model, loaded, prompt, 2, tolerance=1e-2)

        def read(start, count=1):
            loaded(np.array([TEXT[start:][:count]]), np.array([start]))
            return loaded.method("logits")()

        expected = read(0, 2), read(2)
        read(0, 2)
        for start in (1, 3):
            with pytest.raises(vkdelegate.InputError, match="only goes forward"):
                read(start)
        assert loaded.method("position")().tolist() == [2]
        with Inspector(loaded).watching() as calls:
            assert np.array_equal(read(2), expected[1])
        assert len(calls) == 2  # the step and `logits`


def test_parts_that_do_not_overlap():
    assert list(slots.parts(0, 519, None, False)) == [(0, 512), (512, 516), (516, 518), (518, 519)]
    assert list(slots.parts(3, 9, 5, False)) == [(0, 6), (6, 8), (8, 9)]


@pytest.mark.parametrize(
    ("name", "memories"),
    [
        ("lfm2", 2),
        ("mamba2", 6),
        ("kimi_linear", 4),
        ("deepseek_v3", 0),
        ("gemma4_unified", 0),
        ("llama4_text", 0),
    ],
)
def test_the_trial_finds_its_logits_with_our_operators(name, memories):
    with torch.no_grad():
        assert len(tried(build(name), 12).layout.memories) == memories


def faintly_remembering():
    """Far too faintly for a comparison of logits to notice."""
    model = build("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda _, x, y: y + 1e-7 * y.cumsum(1))
    return model


@pytest.mark.parametrize(
    "make", [faintly_remembering, lambda: build("recurrent_gemma"), lambda: build("zaya")]
)
def test_other_memory_is_refused(make):
    with pytest.raises(vkdelegate.ExportError, match="a token reaches the next"):
        vkdelegate.export_causal_lm(make(), context=12)


@pytest.mark.parametrize(
    ("name", "kind", "opening"),
    [
        ("llama", "causal", "passes the trial"),
        ("xlnet", "causal", "refused: its layers do not go"),  # whose limit on positions is -1
        ("speech_to_text", "speech", "passes the trial"),  # which traces it for any length
        ("dia", "speech", "refused: it fails on a trial"),
        ("moonshine_streaming", "speech", "refused: its encoder gives other results with a mask"),
        ("gemma3", "pictures", "text only: the tokens of a picture"),
    ],
)
@torch.no_grad()
def test_the_survey_gives_each_kind_its_verdict(name, kind, opening):
    assert verdict(name, kind, runs=False, layers=1).startswith(opening)
