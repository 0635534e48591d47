"""What `generate` reads again, and answers that are in progress together."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import zip_longest

import numpy as np
import pytest

import vkdelegate
from scripts.stress import stored
from vkdelegate.api.inspector import Inspector
from vkdelegate.api.sampler import Sampler
from vkdelegate.api.slots import Slot

PROMPT, OTHER, THIRD = [5, 6, 7, 1, 9, 20, 3, 2], [11, 4, 13], [8, 8, 17, 2, 21]
SAMPLED = {"temperature": 1.5, "top_k": 12, "repetition_penalty": 1.7, "seed": 1}


@pytest.fixture(scope="module")
def loaded():
    with stored.read("v1/causal").load() as one, stored.read("v1/conversations").load() as three:
        yield {1: one, 3: three}


@pytest.fixture(params=[1, 3])
def model(request, loaded):
    loaded[request.param].reset_state()
    return loaded[request.param]


@pytest.fixture
def three(loaded):
    loaded[3].reset_state()
    return loaded[3]


def answer(model, prompt, count, **options):
    return list(vkdelegate.generate(model, prompt, count, **options))


def fresh(model, prompt, count, **options):
    model.reset_state()
    tokens = answer(model, prompt, count, **options)
    model.reset_state()
    return tokens


@contextmanager
def reads(model):
    """Collects the rows and the length of the tokens in each call that reads some."""
    shapes = []
    with Inspector(model).watching() as calls:
        yield shapes
    shapes += [x.shape for call in calls for x in call.inputs if x.ndim == 2 and x.dtype == "int64"]


def call_forward(model, token):
    slots = [np.array([0, 1, 2])] * ("context" in model.methods)
    rows = 1 + 2 * len(slots)
    model(np.full((rows, 1), token), np.zeros(rows, np.int64), *slots)


@pytest.mark.parametrize("options", [{}, SAMPLED])
def test_a_turn_reads_only_its_new_tokens(model, options):
    text = PROMPT + fresh(model, PROMPT, 2, **options) + OTHER
    expected = fresh(model, text, 3, **options)
    answer(model, PROMPT, 2, **options)
    with reads(model) as shapes:
        assert answer(model, text, 3, **options) == expected
    assert shapes == [(1, 4), (1, 1), (1, 1)]


@pytest.mark.parametrize(("text", "count"), [(PROMPT[:6] + OTHER[:2], 2), (PROMPT[:7], 1)])
def test_a_text_that_was_edited_is_read_from_the_change(model, text, count):
    expected = fresh(model, text, 3)
    answer(model, PROMPT, 2)
    with reads(model) as shapes:
        assert answer(model, text, 3) == expected
    assert shapes[0] == (1, count)


def test_the_same_prompt_ends_with_the_same_part_and_so_rounds_alike():
    slot, prompt = Slot(0, None, can_go_back=True), list(range(600))
    assert slot.prepare_for(prompt) == [(0, 512), (472, 600)]
    slot.tokens += [7, 7]
    assert slot.prepare_for(prompt) == [(472, 600)]


def test_a_recurrent_memory_goes_on_but_not_back():
    slot = Slot(0, None, can_go_back=False)
    for text, first in ((PROMPT, 0), (PROMPT + OTHER, 8), (PROMPT + OTHER, 0), (PROMPT + THIRD, 0)):
        assert slot.prepare_for(text)[0][0] == first


@pytest.mark.parametrize("disturb", [vkdelegate.Model.reset_state, lambda m: call_forward(m, 23)])
def test_what_others_do_to_the_cache_is_noticed(model, disturb):
    expected = fresh(model, PROMPT, 6, **SAMPLED)
    tokens = vkdelegate.generate(model, PROMPT, 3, **SAMPLED)
    first = next(tokens)
    disturb(model)
    assert [first, *tokens] == expected[:3]
    expected = fresh(model, PROMPT + OTHER, 4)
    answer(model, PROMPT, 1)
    disturb(model)
    assert answer(model, PROMPT + OTHER, 4) == expected


def test_a_prompt_that_failed_is_not_taken_for_read(model):
    expected = fresh(model, PROMPT + OTHER, 2)
    answer(model, THIRD, 1)
    with pytest.raises(vkdelegate.InputError) as kept:
        answer(model, [*PROMPT, 24, 24, 24, 24], 1)
    with reads(model) as shapes:
        assert answer(model, PROMPT + OTHER, 2) == expected
    assert shapes[0] == (1, 8), kept


@pytest.mark.parametrize("can_step", [True, False])
def test_answers_share_steps_and_keep_their_own_settings(three, can_step, monkeypatch):
    monkeypatch.setattr(Sampler, "can_step", can_step)
    stop = fresh(three, THIRD, 4, temperature=3, seed=4)[3]
    asked = [(PROMPT, 8, SAMPLED), (OTHER, 6, {}), (THIRD, 8, {"temperature": 3, "seed": 4})]
    asked[2][2]["stop"] = stop
    expected = [fresh(three, prompt, count, **options) for prompt, count, options in asked]
    assert list(map(len, expected)) == [8, 6, 3]
    answers = [vkdelegate.generate(three, *each[:2], **each[2]) for each in asked]
    first = [next(each) for each in answers]
    with reads(three) as shapes:
        columns = zip(first, *zip_longest(*answers))
        assert [[token for token in each if token is not None] for each in columns] == expected
    assert [rows for rows, _ in shapes] == [3, 3, 3, 2, 2, 1, 1]


def test_threads_get_their_own_answers(three):
    prompts = [PROMPT, OTHER, THIRD] * 2
    expected = [fresh(three, prompt, 12) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: answer(three, prompt, 12), prompts)) == expected


def test_conversations_that_take_turns_keep_their_slots(three):
    texts = [prompt + answer(three, prompt, 2) for prompt in (PROMPT, OTHER, THIRD)]
    with reads(three) as shapes:
        for text in reversed(texts):
            answer(three, [*text, 1], 1)
    assert shapes == [(1, 2)] * 3


def test_the_answer_that_nobody_reads_gives_way(three):
    expected = [fresh(three, prompt, 9) for prompt in (PROMPT, OTHER)]
    answers = [vkdelegate.generate(three, prompt, 9) for prompt in (PROMPT, OTHER, THIRD)]
    first = [next(each) for each in answers]
    del answers[2]  # which frees its slot
    second = vkdelegate.generate(three, THIRD, 9)
    next(second)
    start = [first[0], *(token for _, token, _ in zip(range(6), answers[0], second))]
    answer(three, [1, 2], 1)
    assert start + list(answers[0]) == expected[0]
    assert [first[1], *(next(answers[1]) for _ in range(4))] == expected[1][:5]
    with pytest.raises(vkdelegate.InputError, match=r"taken over.* holds 3"):
        next(answers[1])


def test_one_answers_failure_is_its_own(three, monkeypatch):
    expected, long = fresh(three, OTHER, 8, **SAMPLED), [3] * 30
    good, full = (
        vkdelegate.generate(three, OTHER, 8, **SAMPLED),
        vkdelegate.generate(three, long, 9),
    )
    tokens, step = [next(good)], Sampler.step

    def fail_once(*arguments):
        monkeypatch.setattr(Sampler, "step", step)
        step(*arguments)
        raise vkdelegate.InputError("an overflow in some row")

    next(full)
    monkeypatch.setattr(Sampler, "step", fail_once)
    tokens += [next(good), next(good)]
    next(full)
    assert tokens + list(good) == expected
    next(full)
    with pytest.raises(vkdelegate.InputError, match="context of 32"):
        next(full)


def test_generating_does_not_keep_a_model_alive():
    model = stored.read("v1/conversations").load()
    tokens, alive = vkdelegate.generate(model, OTHER, 3), weakref.ref(model._loaded)
    next(tokens)
    del model, tokens
    gc.collect()
    assert alive() is None
