"""Decoders that see."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from harness import assert_matches

import vkdelegate
from scripts.architectures.tiny import tiny_media, tiny_model
from vkdelegate.api.inspector import Inspector
from vkdelegate.api.media import Placement
from vkdelegate.huggingface.causal import tried
from vkdelegate.huggingface.media import Tower
from vkdelegate.huggingface.media_export import check_placement

PLACEHOLDER = 299


def build(name):
    model = tiny_model(name, transformers.AutoModelForImageTextToText, layers=2)
    return model.requires_grad_(False)


def assert_sees_like(model, loaded, prompt, **inputs):
    tokens = list(prompt)
    for token in vkdelegate.generate(loaded, prompt, 2, inputs=inputs):
        text = torch.tensor([tokens])
        types = {"mm_token_type_ids": (text == PLACEHOLDER).int()} if len(inputs) > 1 else {}
        expected = model(input_ids=text, use_cache=False, **inputs, **types).logits[0, -1]
        assert_matches(torch.from_numpy(loaded.method("logits")()), expected, 1e-4)
        assert token == expected.argmax()
        tokens.append(token)
    assert len(tokens) == len(prompt) + 2


@pytest.fixture(scope="module")
def llava():
    model = build("llava")
    with vkdelegate.load(vkdelegate.export_causal_lm(model, context=48)) as loaded:
        yield model, loaded


@pytest.mark.whole_model
def test_each_prompt_sees_its_own_pictures(llava):
    one, pixels = [5, 6, *[PLACEHOLDER] * 16, 7], torch.randn(2, 3, 16, 16)
    assert_sees_like(*llava, one + one[1:], pixel_values=pixels)
    assert_sees_like(*llava, one, pixel_values=pixels[1:])
    with Inspector(llava[1]).watching() as calls:  # a later turn about the same picture
        assert_sees_like(*llava, [*one, 8, 9], pixel_values=pixels[1:].clone())
    assert max(x.shape[1] for call in calls for x in call.inputs if x.ndim == 2) == 2
    assert_sees_like(*llava, [5, 6, *range(30, 44)])


@pytest.mark.whole_model
def test_inputs_that_do_not_suit_the_prompt_are_refused(llava):
    prompt, picture = [5, *[PLACEHOLDER] * 16], np.zeros((3, 16, 16))
    whole = {"pixel_values": picture, "input_ids": [prompt], "attention_mask": [[1] * 17]}
    vkdelegate.generate(llava[1], prompt, 1, inputs=whole)
    for inputs, problem in (
        (None, "16 times, but `inputs` give 0 x 16"),
        ({"pixel_values": [picture, picture]}, "give 2 x 16"),
        ({"pixel_values": picture[:, :8]}, r"shape \[1, 3, 16, 16\]"),
        ({"pixel_values": picture.astype(np.uint8)}, "pixel_values"),
        ({"pixels": picture}, r"must hold \['pixel_values'\]"),
        (whole | {"input_ids": [prompt[1:]]}, "not the prompt"),
        (whole | {"attention_mask": [[0] + [1] * 16]}, "unpadded"),
        (picture, "dict"),
    ):
        with pytest.raises(vkdelegate.InputError, match=problem):
            vkdelegate.generate(llava[1], prompt, 1, inputs=inputs)


@torch.no_grad()
def test_positions_with_axes_are_transformers_own():
    model = build("qwen2_vl")
    picture = tiny_media(model)
    placement = Placement.from_bytes(Tower.of(model, picture).placement.to_bytes())
    tokens = torch.tensor([[5, *[PLACEHOLDER] * 6, 6, 7, *[PLACEHOLDER] * 6, 8, 9]])
    expected, _ = model.model.get_rope_index(
        tokens, (tokens == PLACEHOLDER).int(), picture["image_grid_thw"].repeat(2, 1)
    )
    is_feature, positions = placement.marks(placement.places(tokens[0].tolist(), 2), 17)
    assert np.array_equal(positions, expected[:, 0])
    assert np.array_equal(is_feature, tokens[0] == PLACEHOLDER)


@torch.no_grad()
def test_deeper_features_reach_the_first_layers():
    model = build("qwen3_vl")
    tower = Tower.of(model, tiny_media(model))
    assert tower.features.shape[1] == 2
    check_placement(*tried(model, 16), tower)
    with pytest.raises(vkdelegate.ExportError, match="does more with"):
        check_placement(*tried(model, 16), replace(tower, features=tower.features[:, :1]))


@pytest.mark.parametrize(
    ("name", "context", "reason"),
    [
        ("hunyuan_vl", 32, "does more with its image features"),
        ("ovis2", 32, "does more with its image features"),
        ("gemma3", 32, "both directions"),
        ("llava", 16, "takes 16 tokens"),
    ],
)
def test_pictures_that_a_cache_would_get_wrong_are_refused(name, context, reason):
    model = build(name)
    with pytest.raises(vkdelegate.ExportError, match=reason):
        vkdelegate.export_causal_lm(model, context=context, inputs=tiny_media(model))
