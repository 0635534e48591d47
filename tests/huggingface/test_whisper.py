"""A small seeded Whisper, from its features or a sound file to transformers' own tokens."""

import io

import numpy as np
import pytest
import soundfile
import transformers
from encoder_decoders import WHISPER, assert_answers_like, seeded

import vkdelegate
from vkdelegate.api.inspector import Inspector
from vkdelegate.api.speech import transcribe

pytestmark = [pytest.mark.whole_model, pytest.mark.filterwarnings("ignore:The text filled")]

CONTEXT, WINDOW, RATE = 24, 6400, 16_000
END, START, NO_TIMESTAMPS = 80, 81, 98
SUPPRESSED, SUPPRESSED_FIRST = [*range(0, 80, 2), *range(81, 98), 50_000], [*range(1, 60, 2), END]
SETTINGS = {
    "suppress_tokens": [token for token in SUPPRESSED if token not in (90, 91)],
    "begin_suppress_tokens": SUPPRESSED_FIRST,
    "lang_to_id": {"<|en|>": 90, "<|de|>": 91},
    "task_to_id": {"transcribe": 92, "translate": 93},
    "forced_decoder_ids": [[1, None], [2, 92]],
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "max_initial_timestamp_index": 5,
    "is_multilingual": True,
    "max_length": CONTEXT,
    "_from_model_config": False,
}
EXTRACTOR = transformers.WhisperFeatureExtractor(WHISPER["num_mel_bins"])


@pytest.fixture(scope="module")
def whisper():
    tokens = {"eos_token_id": END, "pad_token_id": END, "decoder_start_token_id": START}
    sizes = {"max_target_positions": CONTEXT, "tie_word_embeddings": False}
    model = seeded(transformers.WhisperConfig(**WHISPER | tokens | sizes), **SETTINGS)
    return model, vkdelegate.export_seq2seq_lm(model)


@pytest.fixture
def loaded(whisper):
    with vkdelegate.load(whisper[1]) as model:
        yield model


def sound(count, seed=0):
    """A rising tone in noise that fades, so that some of it is over 80 dB down."""
    time = np.arange(count) / RATE
    noise = np.random.default_rng(seed).standard_normal(count) / 8
    return ((noise + np.sin(4000 * time**2) / 2) * 1e-6 ** (time / time[-1])).astype(np.float32)


def as_file(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, "FLOAT", format="WAV")
    return file.getvalue()


def features(samples):
    room = max(WINDOW, len(samples))
    return EXTRACTOR(samples, sampling_rate=RATE, max_length=room, return_tensors="pt")


def test_greedy_tokens_keep_clear_of_suppressed_ones(whisper, loaded):
    for prompt in ([START], [START, 90, 92, NO_TIMESTAMPS, 7]):
        assert_answers_like(whisper[0], loaded, features(sound(5000)), prompt, 12)


def test_sampled_tokens_keep_clear_of_them_too(loaded):
    inputs, options = {"waveform": sound(5000)}, {"temperature": 100.0, "repetition_penalty": 1.2}
    answers = np.array(
        [
            list(vkdelegate.generate(loaded, [START, 90], 5, inputs=inputs, seed=seed, **options))
            for seed in range(8)
        ]
    )
    assert not np.isin(answers, SETTINGS["suppress_tokens"]).any()
    assert not np.isin(answers[:, 0], SUPPRESSED_FIRST).any()
    assert np.isin(answers[:, 1:], SUPPRESSED_FIRST).any()


def test_the_front_end_is_transformers_own(loaded):
    samples = sound(WINDOW)
    found = loaded.method("input_features")(waveform=samples[None])
    np.testing.assert_allclose(found, features(samples).input_features, atol=1e-3)


def test_a_waveform_stands_for_its_features(loaded):
    def answer(**inputs):
        return list(vkdelegate.generate(loaded, [START], 6, inputs=inputs))

    samples = sound(3000)
    assert answer(waveform=samples) == answer(**features(samples), attention_mask=[1, 0])
    for wrong in (sound(WINDOW + 1), np.zeros((2, 100)), []):
        with pytest.raises(vkdelegate.InputError, match="one channel of 1 to 6,400 samples"):
            answer(waveform=wrong)


@pytest.mark.parametrize("options", [{}, {"language": "German"}, {"task": "translate"}])
def test_a_long_recording_is_heard_as_in_transformers(whisper, loaded, options):
    samples = sound(3 * WINDOW + 500)
    (expected,) = whisper[0].generate(**features(samples), **options).tolist()
    found = list(transcribe(loaded, as_file(samples), **options))
    assert found == [token for token in expected if token < NO_TIMESTAMPS] and len(found) > 5


def test_a_short_recording_is_encoded_once_and_never_cut_in_silence(whisper, loaded):
    inputs = features(samples := sound(4000, seed=1))
    (language,) = whisper[0].detect_language(inputs.input_features).tolist()
    prompt = [START, language, 92, NO_TIMESTAMPS]
    expected = assert_answers_like(whisper[0], loaded, inputs, prompt, CONTEXT - len(prompt))
    with pytest.warns(UserWarning, match="may be missing"), Inspector(loaded).watching() as calls:
        found = list(transcribe(loaded, as_file(samples)))
    assert found == [token for token in expected if token < NO_TIMESTAMPS]
    shapes = [call.inputs[0].shape for call in calls if call.inputs]
    assert shapes.count(inputs.input_features.shape) == 1
    assert list(transcribe(loaded, as_file(samples), max_tokens=2)) == found[:2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "elvish"}, "Its codes are de, en"),
        ({"task": "sing"}, "task must be"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
    ],
)
def test_bad_options_are_refused_at_once(loaded, options, message):
    with pytest.raises(vkdelegate.InputError, match=message):
        transcribe(loaded, as_file(sound(100)), **options)


def test_the_decoder_needs_the_encoder_first(loaded):
    with pytest.raises(vkdelegate.InputError, match="input_features"):
        vkdelegate.generate(loaded, [START], 1)
    with pytest.raises(vkdelegate.InputError, match="encode"):
        loaded(np.array([[START]]), np.array([0]))


def test_a_decode_step_takes_eight_dependent_dispatches_a_layer(many_bindings, loaded):
    tokens = vkdelegate.generate(loaded, [START], 3, inputs={"waveform": sound(100)})
    next(tokens)
    with Inspector(loaded).watching() as calls:
        next(tokens)
    (call,) = calls
    stages = [[each.kernel for each in stage] for stage in call.executable.stages]
    first, _, second, _ = (at for at, stage in enumerate(stages) if "attention_cached" in stage[0])
    assert [len(stage) for stage in stages[first:second]] == [1] * 8, stages
