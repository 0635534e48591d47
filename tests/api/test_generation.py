"""What `generate` takes, and what it does without finite logits, on a file of the first release."""

import numpy as np
import pytest
import torch
from language_models import with_nan

import vkdelegate
from scripts.stress import stored
from vkdelegate.api.inspector import Inspector

CAUSAL, PROMPT = stored.read("v1/causal"), [5, 6, 7]


@pytest.fixture
def model():
    with CAUSAL.load() as loaded:
        yield loaded


def answer(model, prompt=PROMPT, **options):
    return list(vkdelegate.generate(model, prompt, 4, **options))


def test_prompts_in_every_form(model):
    tensor = torch.tensor(PROMPT)
    for prompt in (tensor, tensor[None].int(), list(tensor), np.uint8(PROMPT), range(5, 8)):
        assert answer(model, prompt) == answer(model)
    assert answer(model, tensor[0]) == answer(model, np.array(5)) == answer(model, [5])


@pytest.mark.parametrize(
    "prompt",
    [
        *(None, "text", b"text", ["text"], {"input_ids": PROMPT}, [[5, 6], [7]], [[5], [6]]),
        *([5.0], torch.ones(2).bfloat16(), [True], [5, None], [2**70], np.uint64([2**63])),
        torch.tensor(PROMPT, device="meta"),
    ],
)
def test_what_is_no_prompt_is_refused_at_once(model, prompt):
    with pytest.raises(vkdelegate.InputError, match="The prompt must be"):
        vkdelegate.generate(model, prompt, 1)


@pytest.mark.parametrize("token", [-1, 24, 2**32 + 5])
def test_a_token_outside_the_vocabulary_is_refused(model, token):
    with pytest.raises(vkdelegate.InputError):
        answer(model, [5, token])


def test_stop_in_every_form(model):
    whole = answer(model)
    last = torch.tensor(whole[-1])
    for stop in (last, last[None], [last], last.numpy(), {whole[-1], 99}, [None, whole[-1]]):
        assert answer(model, stop=stop) == whole[: whole.index(whole[-1])]
    assert answer(model, stop=None) == answer(model, stop=torch.tensor([])) == whole


@pytest.mark.parametrize("stop", ["</s>", "", b"a", ["</s>"], 2.5, torch.ones(1), [[1, 2]], object])
def test_what_is_no_stop_is_refused_at_once(model, stop):
    with pytest.raises(vkdelegate.InputError, match="stop must be"):
        vkdelegate.generate(model, PROMPT, 1, stop=stop)


def test_nan_never_becomes_a_token(model):
    whole = answer(model)
    with vkdelegate.load(with_nan(CAUSAL.program, "embed_tokens", whole[0])) as spoiled:
        for options in ({}, {"stop": 0}, {"temperature": 1e-320}):
            tokens = vkdelegate.generate(spoiled, PROMPT, 4, **options)
            assert next(tokens) == whole[0]
            with pytest.raises(vkdelegate.InputError, match="not finite"):
                next(tokens)
    one_logit = vkdelegate.load(with_nan(CAUSAL.program, "lm_head", 9))
    with pytest.raises(vkdelegate.InputError, match="not finite"):
        next(vkdelegate.generate(one_logit, PROMPT, 1))


def test_an_ordinary_step_is_one_call(model):
    tokens = vkdelegate.generate(model, PROMPT, 4)
    next(tokens)
    with Inspector(model).watching() as calls:
        rest = list(tokens)
    assert len(calls) == 3 + rest.count(0) < 6  # only a 0 may stand for NaN


def test_inputs_for_a_model_that_takes_none_are_refused(model):
    assert answer(model, inputs={}) == answer(model)
    with pytest.raises(vkdelegate.InputError, match="must hold nothing"):
        answer(model, inputs={"pixel_values": np.ones(3)})
