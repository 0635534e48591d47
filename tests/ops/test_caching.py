"""What today's models ask of attention to a cache, in a decode step and in a prompt."""

import pytest
import torch
from harness import check, rand, record, to_array

import vkdelegate
from vkdelegate.backend.operators import attend, cross_attend

STEP, FEW, PROMPT = 1, 3, 37
CAPACITY = 150


def operands(queries, width=16, value_width=16):
    """Two rows, and a cache of three slots that holds NaN wherever no token is."""
    query, key = rand(2, 4, queries, width), rand(2, 2, queries, width)
    cache = rand(3, 2, 2, CAPACITY, -(-max(width, value_width) // 4) * 4)
    cache[..., 0, :, width:] = cache[..., 1, :, value_width:] = 0
    cache[0, :, :, 101:] = cache[1] = cache[2, :, :, 4:] = torch.nan
    return query, key, rand(2, 2, queries, value_width), cache, torch.tensor([101, 4])


def with_everything(query, key, value, cache, start, sinks, bias, slots):
    return attend(query, key, value, cache, start, 0.5, 90, 1.5, sinks, bias, slots)


def extras():
    return torch.tensor([-torch.inf, -1.0, 2.0, 6.0]), rand(4, 21), torch.tensor([0, 2])


def test_the_operator_means_what_pytorchs_attention_does():
    query, key, value, cache, start = operands(FEW, 12, 8)
    sinks, bias, slots = extras()
    _, found = attend(query, key, value, cache, start, 0.5, None, None, sinks, bias, slots)
    keys = torch.cat([cache[2, :, 0, :4], key[1], torch.zeros(2, 1, 12)], 1)
    values = torch.cat([cache[2, :, 1, :4, :8], value[1], torch.zeros(2, 1, 8)], 1)
    age = torch.arange(4, 7)[:, None] - torch.arange(7)
    mask = torch.where(age < 0, -torch.inf, bias[:, age])
    mask = torch.cat([mask, sinks[:, None, None].expand(4, FEW, 1)], 2)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query[1], keys, values, mask, scale=0.5, enable_gqa=True
    )
    torch.testing.assert_close(found[1], expected.transpose(0, 1))


@pytest.mark.parametrize(("queries", "half"), [(STEP, True), (FEW, False), (PROMPT, True)])
def test_capped_scores_sinks_biases_and_slots(queries, half, level, retune, kernel_for):
    retune(cores=64, cached_keys_per_split=40)
    kernels = check(with_everything, *operands(queries), *extras(), half=half)
    is_tiled = queries == PROMPT and level != "baseline"
    wanted = kernel_for("attention", half) if is_tiled else "attention_cached"
    assert any(kernel.startswith(wanted) for kernel in kernels)


@pytest.mark.parametrize(
    ("queries", "width", "value_width"), [(1, 24, 16), (37, 24, 16), (1, 6, 9)]
)
def test_values_unlike_their_keys(queries, width, value_width):
    def layer(*given):
        return attend(*given[:5], 0.3, None, None, None, None, given[5])

    check(layer, *operands(queries, width, value_width), torch.tensor([0, 2]))


@pytest.mark.parametrize(
    ("queries", "width", "half"), [(STEP, 16, True), (FEW, 6, False), (PROMPT, 16, True)]
)
def test_attention_to_an_encoders_cache(queries, width, half, retune):
    retune(cores=64, crossed_keys_per_split=50)
    query, _, _, cache, length = operands(queries, width, width)
    kernels = check(
        lambda *given: cross_attend(*given[:3], 0.3, None, given[3]),
        *(query, cache, length, torch.tensor([0, 2])),
        half=half,
    )
    assert any("split 3" in kernel for kernel in kernels) == (queries == STEP)


@pytest.mark.parametrize("half", [False, True])
def test_a_nan_in_a_key_does_not_reach_the_tokens_before_it(half):
    query, key, value, cache, start = operands(PROMPT)
    key[0, 1, 20, 3] = torch.nan
    check(
        lambda *given: attend(*given, 0.3, None)[1],
        *(query[:1], key[:1], value[:1], cache[:1], start[:1]),
        half=half,
    )


@pytest.mark.parametrize("queries", [STEP, FEW])
def test_bad_slots_and_positions_are_errors(queries):
    given = [*operands(queries), *extras()]
    delegate = record(with_everything, given)
    for at, wrong, message in [
        (7, [2, 2], "slots must rise"),
        (7, [2, 0], "slots must rise"),
        (7, [0, 3], "slots must rise"),
        (7, [-1, 2], "slots must rise"),
        (4, [0, CAPACITY], "do not fit"),
    ]:
        changed = [*given[:at], torch.tensor(wrong), *given[at + 1 :]]
        with pytest.raises(IndexError):
            with_everything(*changed)
        with pytest.raises(vkdelegate.InputError, match=message):
            delegate.run([to_array(each) for each in changed])


def test_an_empty_encoders_cache_is_an_error():
    given = [rand(1, 2, 1, 16), rand(1, 2, 2, 9, 16), torch.tensor([9])]
    delegate = record(lambda *each: cross_attend(*each, 0.3), given)
    for length in (0, 10):
        with pytest.raises(vkdelegate.InputError, match="encoder has not run"):
            delegate.run([to_array(each) for each in (*given[:2], torch.tensor([length]))])


def test_queries_beyond_a_binding_go_in_parts(restrict):
    restrict(max_binding_bytes=8192)
    query, key, cache = rand(1, 16, 21, 16), rand(1, 1, 21, 16), rand(1, 1, 2, 30, 16)

    def both(query, key, cache, start):
        return attend(query, key, -key, cache, start, 0.3, 9), cross_attend(
            query, cache, start, 0.3
        )

    check(both, query, key, cache, torch.tensor([5]))


@pytest.mark.parametrize(
    ("width", "shared_kib", "group"), [(4, 32, 512), (64, 32, 512), (64, 16, 256), (512, 16, 128)]
)
def test_a_long_cache_takes_the_largest_group_that_fits(width, shared_kib, group, restrict, retune):
    restrict(max_invocations=1024, max_shared_bytes=shared_kib * 1024)
    retune(cores=1)

    def step(query, key, *rest):
        return attend(query, key, -key, *rest, width**-0.5, None)

    given = [*rand(2, 1, 1, 1, width), rand(1, 1, 2, 600, width), torch.tensor([590])]
    check(step, *given)
    nodes = record(step, given).compute_graph(list(map(to_array, given))).nodes
    (found,) = [node.step.constants for node in nodes if node.kernel == "attention_cached"]
    assert found["GROUP_SIZE"] == group
