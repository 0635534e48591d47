"""Our rules for barred and forced tokens are those of transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers

from vkdelegate.api.timestamps import Timestamps
from vkdelegate.huggingface.seq2seq.token_rules import TokenRules, unapplied_settings

VOCABULARY, COUNT = 12, 14
FORCED = {"forced_bos_token_id": 4, "forced_eos_token_id": [2, 5]}


@pytest.fixture(scope="module")
def model():
    sizes = {"d_model": 8, "d_kv": 4, "num_heads": 1, "d_ff": 8, "num_layers": 1}
    config = transformers.T5Config(vocab_size=VOCABULARY, **sizes)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize("prompt", [[3], [3, 7, 7]])
@pytest.mark.parametrize(
    "settings",
    [
        FORCED | {"begin_suppress_tokens": [6, 7], "suppress_tokens": [5, 99]},
        {"min_length": 6, "bad_words_ids": [[1], [2]]},
        {"min_new_tokens": 4, "begin_suppress_tokens": [0]},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 3},
    ],
)
def test_each_step_has_transformers_scores(model, settings, prompt):
    config = transformers.GenerationConfig(
        **settings, eos_token_id=2, decoder_start_token_id=3, max_length=len(prompt) + COUNT
    )
    model._prepare_special_tokens(config, device="cpu")
    theirs = model._get_logits_processor(config, len(prompt), device="cpu")
    ours = TokenRules(config, VOCABULARY, 20)
    ours.span.copy_(torch.tensor([len(prompt), config.max_length]))
    text = torch.cat([torch.tensor(prompt), torch.randint(6, 9, (COUNT,))])
    known = 0
    for length in range(len(prompt), config.max_length):
        logits = torch.randn(VOCABULARY)
        found = ours(logits, text[known:length], torch.arange(known, length))
        assert torch.equal(found, theirs(text[None, :length], logits[None])[0])
        known = length


def test_settings_that_are_not_applied_are_named():
    config = transformers.GenerationConfig(num_beams=4, bad_words_ids=[[1], [2, 3]])
    assert unapplied_settings(config) == ["num_beams=4", "bad_words_ids of several tokens"]
    assert not unapplied_settings(transformers.GenerationConfig(num_beams=1, min_length=3))


def test_whispers_timestamps_follow_transformers_rules():
    settings = {"no_timestamps_token_id": 22, "max_initial_timestamp_index": 3, "eos_token_id": 20}
    config = transformers.GenerationConfig(**settings)
    theirs = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=1)
    ours, random = Timestamps(22, 20, 3), np.random.default_rng(0)
    for _ in range(20):
        answer = []
        for _ in range(10):
            logits = 3 * random.standard_normal(40, np.float32)
            expected = theirs(torch.tensor([[21, *answer]]), torch.tensor(logits[None]))[0]
            np.testing.assert_array_equal(ours.enforce(logits, answer), expected)
            answer.append(int(expected.argmax()))


@pytest.mark.parametrize(
    ("answer", "kept", "resume"),
    [([23, 1, 25, 26, 2], 3, 4), ([23, 1, 25, 26, 2, 30], 6, None), ([23, 1], 2, None)],
)
def test_a_stretch_that_the_window_cut_is_heard_again(answer, kept, resume):
    assert Timestamps(22, 20, 3).finished(answer) == (answer[:kept], resume)
