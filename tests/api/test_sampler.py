"""The sampler against transformers' processors, by itself and inside a decode step."""

import numpy as np
import pytest
import torch
import transformers

import vkdelegate
from scripts.stress import stored
from vkdelegate.api.inspector import Inspector
from vkdelegate.api.sampler import Sampler, _sampler_alone
from vkdelegate.compiler.compiler import GraphCompiler
from vkdelegate.kernels.sampler import Settings

CAUSAL, PROMPT = stored.read("v1/causal"), [5, 6, 7]
EVERYTHING = Settings(1.5, top_k=12, top_p=0.9, min_p=0.1, repetition_penalty=1.7)
SETTINGS = [
    Settings(0.7),
    Settings(top_k=5),
    Settings(2.0, top_p=0.8),
    Settings(min_p=0.2),
    Settings(repetition_penalty=3.0),
    Settings(3.0, top_k=9, top_p=0.6),
    EVERYTHING,
]


@pytest.fixture
def model():
    with CAUSAL.load() as loaded:
        yield loaded


def drawer(logits, text=(0,)):
    delegate = CAUSAL.load()._loaded.delegate(_sampler_alone(len(logits)))
    inputs = [np.float32(logits), np.isin(np.arange(len(logits)), text)]
    return lambda settings, uniform: int(delegate.run([*inputs, settings.words(uniform)])[0][0])


def probabilities(logits, text, settings):
    """Of tokens that tie at top-p's cut, transformers keeps any. Here they are the first."""
    ids, scores = torch.tensor([list(text)]), torch.tensor(np.float32(logits))[None].double()
    scores = transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty)(ids, scores)
    order = scores[0].argsort(descending=True, stable=True)
    for processor in (
        transformers.TemperatureLogitsWarper(settings.temperature),
        transformers.TopKLogitsWarper(settings.top_k or len(logits)),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
    ):
        scores = processor(ids, scores)
    return scores[0].softmax(0).sort(descending=True).values[order.argsort()].numpy()


def assert_distributed_like_transformers(logits, text, all_settings, draws):
    """Evenly spread draws hit each token as often as is due, give or take one."""
    draw = drawer(logits, text)
    for settings in all_settings:
        expected = probabilities(logits, text, settings)
        tokens = [draw(settings, (at + 0.5) / draws) for at in range(draws)]
        counts = np.bincount(tokens, minlength=len(logits))
        assert np.abs(counts - draws * expected).max() < 1, settings
        assert not counts[expected == 0].any(), settings


def test_the_distribution_is_that_of_transformers():
    logits = np.random.default_rng(0).normal(size=20)
    logits[3] = -np.inf
    assert_distributed_like_transformers(logits, range(0, 20, 2), SETTINGS, 100)


def test_top_k_keeps_all_ties_and_top_p_those_that_it_needs():
    logits = np.full(600, -30.0)
    logits[[7, 130, 131, 400, 599]], logits[300] = [0.0, -0.0, 0.0, -0.0, 0.0], 1
    settings = [Settings(top_k=2), Settings(top_p=0.7), Settings(top_k=3, top_p=0.5, min_p=0.4)]
    assert_distributed_like_transformers(logits, [0], settings, 30)
    assert_distributed_like_transformers(np.ones(4), [0], [Settings(top_p=0.5)], 4)


@pytest.mark.parametrize("stored_as", [np.float32, np.float16])
def test_cuts_are_exact_among_many_flat_logits(level, restrict, stored_as):
    """The tokens at the cut come last in the order of drawing, and the others in their own."""
    restrict(max_groups=23)  # which leaves spare workgroups
    logits = np.random.default_rng(1).normal(size=40_001).astype(stored_as)
    draw = drawer(logits)
    for settings in (
        Settings(0.7, top_p=0.9),
        Settings(top_k=30_000),
        Settings(top_k=20_000, top_p=0.3),
    ):
        expected = probabilities(logits, [0], settings)
        kept = np.flatnonzero(expected)
        kept = kept[np.argsort(logits[kept] == logits[kept].min(), kind="stable")]
        middles = np.cumsum(expected[kept]) - expected[kept] / 2
        for at in (0, len(kept) // 3, -1):
            assert draw(settings, middles[at]) == kept[at], settings
        assert draw(settings, 1 - 2**-53) == kept[-1]


def test_extreme_settings_and_logits():
    draw = drawer([-3e38, 3e38, -np.inf, 3e38, 0], text=[0, 2, 3])
    for settings, first, last in (
        (Settings(0), 1, 1),
        (Settings(0, repetition_penalty=1e-300), 3, 3),
        (Settings(5e-324), 1, 3),
        (Settings(min_p=1), 1, 3),
        (Settings(top_p=5e-324), 1, 1),
        (Settings(1e300, top_k=2**70), 0, 4),
        (Settings(repetition_penalty=1e300), 1, 1),
    ):
        assert (draw(settings, 0), draw(settings, 1 - 2**-53)) == (first, last), settings
    assert drawer([-2.0])(EVERYTHING, 0.5) == 0


@pytest.mark.parametrize("logits", [[0, np.nan], [-np.nan, 0], [np.inf, 0], [-np.inf, -np.inf]])
def test_no_token_comes_of_logits_without_a_finite_maximum(logits):
    draw = drawer(logits)
    assert [draw(each, 0.5) for each in (Settings(), Settings(0), EVERYTHING)] == [-1] * 3


def test_the_penalty_sees_the_prompt_and_the_answer_and_no_earlier_text(model):
    for prompt in (list(range(8, 16)), PROMPT):
        text, changed = list(prompt), False
        for token in vkdelegate.generate(model, prompt, 8, repetition_penalty=50):
            logits = model.method("logits")()
            assert token == probabilities(logits, text, Settings(repetition_penalty=50.0)).argmax()
            changed |= token != logits.argmax()
            text.append(token)
        assert changed


@pytest.mark.parametrize(
    "settings", [Settings(2.0), Settings(2.0, top_k=4), Settings(2.0, top_p=0.6), EVERYTHING]
)
def test_a_step_draws_what_the_sampler_alone_would(model, monkeypatch, settings):
    def answer(seed):
        return list(vkdelegate.generate(model, PROMPT, 12, seed=seed, **settings._asdict()))

    expected = answer(1)
    assert answer(2) != expected == answer(1)
    monkeypatch.setattr(Sampler, "can_step", False)
    assert answer(1) == expected


@pytest.mark.parametrize(
    ("settings", "passes"),
    [(Settings(), 4), (Settings(top_p=0.5), 7), (Settings(top_k=3), 7), (EVERYTHING, 10)],
)
def test_a_step_is_one_call_with_only_the_passes_that_it_needs(model, settings, passes):
    tokens = vkdelegate.generate(model, PROMPT, 2, **settings._asdict())
    next(tokens)
    with Inspector(model).watching() as calls:
        next(tokens)
    (call,) = calls
    assert [port.shape for port in call.executable.outputs] == [(1,)]
    stages = [[each.kernel for each in stage] for stage in call.executable.stages]
    assert all(any("sampler" in each for each in stage) for stage in stages[-passes:]), stages
    assert not any("sampler" in each for each in stages[-passes - 1]), stages


def test_other_numbers_in_the_settings_need_no_plan(model, monkeypatch):
    list(vkdelegate.generate(model, PROMPT, 2, temperature=1, top_k=2, top_p=0.3))
    monkeypatch.delattr(GraphCompiler, "compile")
    assert len(list(vkdelegate.generate(model, PROMPT, 2, **EVERYTHING._asdict()))) == 2


def test_a_closed_model_samples_no_more(model):
    tokens = vkdelegate.generate(model, PROMPT, 2, temperature=1)
    next(tokens)
    model.close()
    with pytest.raises(vkdelegate.Error, match="closed"):
        next(tokens)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("top_k", [-1, 2.5, "3"]),
        ("min_p", [-0.1, 1.1, np.nan]),
        ("repetition_penalty", [0, -1, np.inf, np.nan, None]),
    ],
)
def test_bad_settings_are_refused_at_once(model, name, values):
    for value in values:
        with pytest.raises(vkdelegate.InputError, match=f"{name} must be"):
            vkdelegate.generate(model, PROMPT, 1, **{name: value})
