import numpy as np
import pytest
import torch
from harness import check, rand, record

import vkdelegate
from vkdelegate.backend.recurrence import recur, resume


def operands(kind, tokens, width, heads=4, rows=5):
    """Three rows of a batch: one forgets, one goes on, and one must stay as it is."""
    query, key = (rand(3, tokens, 2, width) / width**0.5 for _ in range(2))
    steps = {"head": 1, "column": width, "rate": rows}[kind]
    rate = torch.rand(heads, rows, width) if kind == "rate" else None
    state = rand(3, heads, rows, width)
    state[0] = torch.nan
    step = -torch.rand(3, tokens, heads, steps) / 4
    return [query, key, rand(3, tokens, heads, rows), step], rate, state, torch.tensor([0, 9, -1])


@pytest.mark.parametrize(
    ("kind", "corrects", "tokens", "width"),
    [
        ("head", False, 1, 128),
        ("head", True, 7, 40),
        ("column", True, 5, 6),
        ("rate", False, 9, 16),
        ("rate", False, 3, 1),
    ],
)
def test_each_kind_of_decay(kind, corrects, tokens, width, level):
    given, rate, state, start = operands(kind, tokens, width)
    strength = torch.rand(3, tokens, 4, 1) if corrects else None
    kernels = check(
        lambda state, start, *given: recur(*given, rate, strength, state, start),
        *(state, start, *given),
    )
    assert sum(f" by {kind}" in kernel for kernel in kernels) == 1


def test_a_long_text_takes_several_launches():
    given, _, state, start = operands("head", 1030, 8)
    state = state.bfloat16()  # which must not round what one launch hands to the next
    kernels = check(lambda *given: recur(*given[:4], None, None, *given[4:]), *given, state, start)
    assert sum(kernel.startswith("recurrence") for kernel in kernels) == 3


@pytest.mark.parametrize(("tokens", "rows"), [(9, 5), (1, 30)])
def test_tokens_or_states_beyond_a_binding(tokens, rows, restrict):
    restrict(max_binding_bytes=8192)
    given, rate, state, start = operands("rate", tokens, 6, rows=rows)
    kernels = check(lambda *given: recur(*given[:4], rate, None, *given[4:]), *given, state, start)
    assert sum(kernel.startswith("recurrence") for kernel in kernels) > 1


def test_the_widest_state_in_half_precision(level):
    given, _, state, start = operands("head", 3, 1024, rows=2)
    check(lambda *given: recur(*given[:4], None, None, *given[4:]), *given, state, start, half=True)


def test_a_model_resumes_only_where_it_stopped():
    tokens, position = torch.zeros(1, 3, dtype=torch.int64), torch.tensor([4])
    delegate = record(lambda *given: resume(tokens, *given, 7), (position.clone(), position))

    def run(start, position):
        return delegate.run([np.array([start]), np.array([position])])[0].tolist()

    assert (run(0, 4), run(4, 4)) == ([0], [4])
    for start, position, problem in ((3, 4, "forward"), (5, 5, "of 7"), (-1, 4, "of 7")):
        with pytest.raises(vkdelegate.InputError, match=problem):
            run(start, position)
