"""Models that are exported for several conversations, against transformers on each whole text."""

import numpy as np
import pytest
import torch
import transformers
from exporting import Exported
from harness import assert_matches
from language_models import HEADS, SIZES, build, last_logits

import vkdelegate
from vkdelegate.api.inspector import Inspector

pytestmark = pytest.mark.whole_model

TINY = SIZES | HEADS | {"pad_token_id": 0, "eos_token_id": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
CONFIGS = {
    "a convolution": lambda: transformers.Lfm2Config(
        **TINY, layer_types=["conv", "full_attention"]
    ),
    "a recurrence": lambda: transformers.MambaConfig(
        vocab_size=1100, hidden_size=32, num_hidden_layers=1, initializer_range=0.5
    ),
    "LongRoPE": lambda: transformers.Phi3Config(
        **TINY | {"num_hidden_layers": 1},
        original_max_position_embeddings=7,
        rope_parameters=LONGROPE,
    ),
}


def assert_continue_together(model, loaded, texts, count, tolerance=1e-4):
    """Extends the texts. Gives the shape of the tokens in each call that read some."""
    answers = [vkdelegate.generate(loaded, text, count) for text in texts]
    with Inspector(loaded).watching() as calls:
        for tokens in zip(*answers, strict=True):
            for text, token in zip(texts, tokens):
                expected = last_logits(model, text)
                assert expected.max() - expected[token] <= tolerance * expected.abs().max()
                text.append(token)
    found = torch.from_numpy(loaded.method("logits")(np.arange(len(texts))))
    assert_matches(found, torch.stack([last_logits(model, t[:-1]) for t in texts]), tolerance)
    return [x.shape for call in calls for x in call.inputs if x.ndim == 2]


@pytest.mark.parametrize("kind", CONFIGS)
def test_each_conversation_has_its_own_memory_and_position(kind):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval()
    exported = Exported(vkdelegate.export_causal_lm(model, context=24, conversations=2))
    assert exported.on_cpu == []
    texts = [[5, 900, 17, 3], [1050, 8]]
    with exported.load() as loaded:
        assert (2, 1) in assert_continue_together(model, loaded, texts, 7)
        texts = [[*text, 77] for text in texts]
        assert assert_continue_together(model, loaded, texts, 2) == [(1, 2), (1, 2), (2, 1)]
        texts[0][5:] = []  # back, and for LongRoPE to the other side of its switch
        assert assert_continue_together(model, loaded, texts, 1)[0] == (1, 4)


def test_eight_conversations_in_halves():
    model = build("llama")
    program = vkdelegate.export_causal_lm(model, context=16, conversations=8, precision="fp16")
    texts = [torch.randint(1100, (1 + row % 2,)).tolist() for row in range(8)]
    with vkdelegate.load(program) as loaded:
        assert assert_continue_together(model, loaded, texts, 3, 1e-2)[8:] == [(8, 1)] * 2
        with pytest.raises(vkdelegate.InputError, match="slots must rise"):
            loaded(np.ones((2, 1), np.int64), np.array([0, 0]), np.array([3, 3]))


def test_what_cannot_hold_several_conversations_is_refused():
    model = build("gpt2")
    for options, reason in (
        ({"conversations": 0}, "from 1 to"),
        ({"conversations": 2.0}, "from 1 to"),
        ({"conversations": 2, "native": True}, "one answer at a time"),
    ):
        with pytest.raises(vkdelegate.ExportError, match=reason):
            vkdelegate.export_causal_lm(model, context=16, **options)
    model.transformer.wpe.register_forward_hook(lambda _, given, result: result[:1])
    with pytest.raises(vkdelegate.ExportError, match="mixes the rows"):
        vkdelegate.export_causal_lm(model, context=16, conversations=2)
