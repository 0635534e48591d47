from functools import partial

import pytest
import torch
from harness import assert_matches, check, rand, record
from torch.nn.functional import scaled_dot_product_attention as attention

from vkdelegate.backend.operators import attend


def operands(queries=37, keys=45, width=16, value_width=None, heads=2, key_heads=None):
    key_heads = key_heads or heads
    return (
        rand(2, heads, queries, width),
        rand(2, key_heads, keys, width),
        rand(2, key_heads, keys, value_width or width),
    )


@pytest.fixture(params=[False, True], ids=["fp32", "fp16"])
def half(request):
    return request.param


def test_plain(half, kernel_for):
    kernels = check(attention, *operands(), half=half)
    assert any(kernel.startswith(kernel_for("attention", half)) for kernel in kernels)


def test_scores_that_keep_rising_for_only_some_queries(half):
    """The subgroups of a workgroup then take different paths."""
    query, key, value = (each.half().float() for each in operands(keys=300))
    query[:, :, :8] *= 64
    check(attention, query, key, value, half=half)


@pytest.mark.parametrize("row", [0, 7, 15])
def test_a_nan_stays_in_its_query(half, row):
    query, key, value = operands()
    query[:, :, row, 0] = torch.nan
    check(attention, query, key, value, half=half)


@pytest.mark.parametrize("scale", [-0.3, 0.0, 1e9])
def test_odd_scales(half, scale):
    query, key, value = (each.mul(4).round() for each in operands())  # the products are exact
    check(partial(attention, scale=scale), query, key, value, half=half)


def test_causal_with_grouped_heads(half):
    check(
        partial(attention, is_causal=True, enable_gqa=True, scale=0.4),
        *operands(70, 70, heads=4, key_heads=2),
        half=half,
    )


def test_widths_that_nothing_divides(half):
    check(attention, *operands(width=5, value_width=7), half=half)


def test_wide_heads():
    check(attention, *operands(5, 9, width=72, value_width=132))
    check(attention, *operands(5, 9, width=260))


def test_wide_heads_take_many_queries_in_blocks(monkeypatch):
    monkeypatch.setattr("vkdelegate.ops.attention._MOST_SCORES", 4 * 9 * 8)
    wide = operands(21, 9, width=260)
    kernels = check(partial(attention, is_causal=True), *wide)
    assert sum("softmax" in kernel for kernel in kernels) == 3
    check(attention, *wide, rand(21, 9))


def test_boolean_mask_with_an_empty_row(half):
    mask = rand(2, 1, 37, 45, dtype=torch.bool)
    mask[0, 0, 3] = False
    check(attention, *operands(), mask, half=half)


def test_mask_of_the_lowest_float(half):
    mask = rand(37, 44).masked_fill(rand(37, 44, dtype=torch.bool), torch.finfo(torch.float32).min)
    mask[5] = torch.finfo(torch.float32).min
    check(attention, *operands(keys=44), mask, half=half)


def test_scores_that_keep_rising(half):
    query, key, value = operands(keys=200)
    check(
        attention,
        query,
        key,
        value,
        torch.arange(200.0).expand(37, 200) - 500,
        half=half,
        tolerance=4e-3 if half else 1e-4,
    )


def test_on_the_weakest_device(baseline):
    check(partial(attention, is_causal=True), *operands())
    check(attention, *operands(), rand(37, 45))


@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 2)])
def test_other_ranks(batch):
    check(attention, rand(*batch, 6, 16), rand(*batch, 9, 16), rand(9, 16), rand(6, 9))


def test_a_constant_mask_that_hides_nothing_is_dropped(many_bindings):
    inputs, mask = operands(5, 9), torch.ones(5, 9, dtype=torch.bool)

    def reads_the_mask():
        delegate = record(lambda *each: attention(*each, mask), inputs)
        check(lambda *each: attention(*each, mask), *inputs)
        nodes = delegate.compute_graph([each.numpy() for each in inputs]).nodes
        return any(node.step.constants.get("MASKED") for node in nodes)

    assert not reads_the_mask()
    mask[2, 3] = False
    assert reads_the_mask()


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("width", [8, 264], ids=["flash", "by products"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_later_key_stays_out_of_earlier_causal_rows(half, width, bad):
    query, key, value = (rand(1, 2, 41, width) for _ in range(3))
    key[:, :, 37:] = bad
    check(lambda *each: attention(*each, is_causal=True)[:, :, :37], query, key, value, half=half)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("tokens", [5, 40])
def test_keys_outside_a_window_stay_out_of_cached_rows(half, tokens):
    query, key, value = (rand(1, 1, tokens, 8) for _ in range(3))
    cache, start = torch.zeros(1, 1, 2, 48, 8), torch.tensor([0])

    def middle_rows(query, key, value, cache):
        return attend(query, key, value, cache, start, 1.0, 2)[1][:, 2:-1]

    expected, key[:, :, [0, -1]] = middle_rows(query, key, value, cache), torch.nan
    inputs = query, key, value, cache
    (found,) = record(middle_rows, inputs, half).run([each.numpy() for each in inputs])
    assert_matches(torch.from_numpy(found), expected, 4e-3 if half else None)


@pytest.mark.parametrize("keys", [70, 72])
@pytest.mark.parametrize("causal", [False, True])
def test_a_padding_mask_that_is_spread_over_the_queries(keys, causal):
    everywhere = torch.ones(1, 1, keys, 1, dtype=torch.bool)

    def attend(q, k, v, is_token):
        mask = everywhere & is_token[:, None, None]
        return attention(q, k, v, mask, is_causal=causal)

    is_token = torch.arange(keys) < torch.tensor([[keys], [37], [1]])
    is_token[0, 50] = False
    kernels = check(attend, *(rand(3, 2, keys, 16) for _ in range(3)), is_token, half=True)
    assert any("attention" in name for name in kernels)
