"""Small seeded encoder-decoder models give transformers' tokens, or are refused."""

import numpy as np
import pytest
import torch
import transformers
from encoder_decoders import BART, BERT, T5, assert_answers_like, seeded
from harness import assert_matches

import vkdelegate
from vkdelegate.api.inspector import Inspector
from vkdelegate.huggingface.seq2seq.methods import Seq2Seq
from vkdelegate.huggingface.seq2seq.sources import source_of
from vkdelegate.huggingface.seq2seq.trial import adapt

SOURCE = torch.randint(4, 120, (1, 21), generator=torch.Generator().manual_seed(0))
RULES = {"forced_bos_token_id": 9, "forced_eos_token_id": 2, "no_repeat_ngram_size": 2}
GEMMA = BERT | {"vocab_size": 120, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 5}


def config_of(name, sizes=BART, **others):
    return transformers.AutoConfig.for_model(name, **sizes | others)


def joined(kind, encoder, decoder):
    return kind.from_encoder_decoder_configs(encoder, decoder)


@pytest.fixture(scope="module")
def t5():
    model = seeded(config_of("t5", T5), **RULES, min_new_tokens=30)
    with vkdelegate.load(vkdelegate.export_seq2seq_lm(model, context=32)) as loaded:
        yield model, loaded


@pytest.mark.whole_model
def test_t5_answers_like_transformers_past_its_last_bias(t5):
    tokens = assert_answers_like(*t5, {"input_ids": SOURCE}, [3], 30, use_cache=False)
    assert (tokens[0], tokens[-1]) == (9, 2) and len(set(tokens)) > 4


@pytest.mark.whole_model
def test_any_mask_and_a_shorter_source_after_a_longer_one(t5):
    mask = torch.ones_like(SOURCE).index_fill(1, torch.tensor([0, 1, 7, 20]), 0)
    for inputs in ({"input_ids": SOURCE, "attention_mask": mask}, {"input_ids": SOURCE[:, :17]}):
        assert_answers_like(*t5, inputs, [3], 4, use_cache=False)


@pytest.mark.whole_model
def test_one_decode_step_serves_every_length_of_source(t5):
    steps = []
    for length in (1, 21):
        tokens = vkdelegate.generate(t5[1], [3], 3, inputs={"input_ids": SOURCE[0, :length]})
        next(tokens)
        with Inspector(t5[1]).watching() as calls:
            next(tokens)
        steps += [call.executable for call in calls]
    assert len(steps) == 2 and steps[0] is steps[1]
    with pytest.raises(vkdelegate.InputError, match=r"1\.\.1024"):
        vkdelegate.generate(t5[1], [3], 1, inputs={"input_ids": np.ones(1025, int)})


@pytest.mark.parametrize(
    "config",
    [
        lambda: config_of("umt5", T5),
        lambda: config_of("bart"),
        lambda: config_of("marian"),
        lambda: config_of("m2m_100"),
        lambda: config_of("speech_to_text", input_feat_per_channel=16, conv_channels=16),
        lambda: transformers.T5GemmaConfig(encoder=GEMMA, decoder=GEMMA, vocab_size=120),
        lambda: joined(
            transformers.VisionEncoderDecoderConfig,
            config_of("vit", BERT, image_size=8, patch_size=4),
            config_of("trocr"),
        ),
    ],
    ids=["UMT5", "BART", "Marian", "M2M100", "Speech2Text", "T5Gemma", "TrOCR"],
)
@torch.no_grad()
def test_other_families_pass_the_trial(config):
    """It compares what would be traced with the model itself, and raises if they differ."""
    model = seeded(config())
    _, layout = adapt(model, source_of(model, None), 20)
    crossings = [call.is_cross for call in layout.calls]
    assert crossings == [False, True] * (len(crossings) // 2)


def test_what_the_caches_would_get_wrong_is_refused():
    remembers, sees_padding = (seeded(config_of("bart")) for _ in range(2))
    remembers.model.decoder.layers[0].fc2.register_forward_hook(lambda m, x, y: y.cumsum(1))
    sees_padding.model.encoder.layers[0].fc2.register_forward_hook(lambda m, x, y: y + y.mean(1))
    for model in (remembers, sees_padding):
        with pytest.raises(vkdelegate.ExportError, match="its logits change"):
            vkdelegate.export_seq2seq_lm(model)


@pytest.mark.parametrize("start", [1, 3], ids=["padding", "another"])
@torch.no_grad()
def test_positions_do_not_depend_on_the_usual_first_token(start):
    """fairseq's models do not count padding, which here is also the decoder's usual start."""
    model = seeded(config_of("m2m_100", decoder_start_token_id=1), eos_token_id=None)
    ours = Seq2Seq(*adapt(model, source_of(model, None), 8), 8)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(SOURCE, decoder_start_token_id=start, **options)
    ours.encode({"input_ids": SOURCE})
    for at, logits in enumerate(expected.logits):
        ours(expected.sequences[:, at, None], torch.tensor([at]))
        assert_matches(ours.logits, logits[0], 1e-4)


@pytest.mark.parametrize(
    ("name", "sizes", "reason"),
    [("bigbird_pegasus", BART, "replaces its own layers"), ("longt5", T5, "every length")],
    ids=["BigBird", "LongT5"],
)
def test_an_encoder_that_changes_with_the_length_is_refused(name, sizes, reason):
    with pytest.raises(vkdelegate.ExportError, match=reason):
        vkdelegate.export_seq2seq_lm(seeded(config_of(name, sizes)), context=8)


def test_the_wrong_exporter_or_size_is_named():
    model = seeded(config_of("bart"))
    with pytest.raises(vkdelegate.ExportError, match="with export_seq2seq_lm"):
        vkdelegate.export_causal_lm(model)
    for other in (model.model, torch.nn.Linear(2, 2), None):
        with pytest.raises(vkdelegate.ExportError, match="takes an encoder-decoder model"):
            vkdelegate.export_seq2seq_lm(other)
    for options in ({"context": 65}, {"context": 8.0}, {"source_context": 65}):
        with pytest.raises(
            vkdelegate.ExportError, match=r"context must be an integer from \d to 64"
        ):
            vkdelegate.export_seq2seq_lm(model, **options)
