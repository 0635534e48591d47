"""Each fusion matches eager PyTorch, and is shown by the kernels that ran to have happened."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, rand, record, to_array
from torch import nn


def families(kernels):
    return [kernel.split()[0].split(".")[0].split("_")[0] for kernel in kernels]


def heavy(kernels):
    """Without the copies that bring inputs to the device."""
    names = families(kernels)
    while names[0] in ("pointwise", "transpose"):
        names.pop(0)
    return names


def test_a_long_chain_is_one_dispatch():
    def chain(x, y):
        for step in range(40):
            x = (x + y) * (1 - step / 100)
        return x

    assert check(chain, rand(8, 8), rand(8, 8)) == ["pointwise"]


def test_a_gated_unit_reads_its_projection_in_half():
    layer, x = nn.Linear(16, 256), rand(40, 16)

    def gated(x):
        projection = layer(x)
        return projection[:, :128] * F.gelu(projection[:, 128:])

    check(gated, x, half=True)
    graph = record(gated, [x], half=True).compute_graph([to_array(x)])
    assert {each.dtype.bits for each in graph.storages if each.count == 40 * 256} == {16}


def test_a_diamond_through_views_is_one_dispatch():
    def diamond(x, y):
        shifted = (x + y).permute(2, 0, 1).reshape(4, 6)
        return shifted * shifted.sigmoid()

    assert check(diamond, rand(2, 3, 4), rand(4)) == ["pointwise"]


@pytest.mark.parametrize("half", [False, True])
def test_bias_activation_and_residual_are_the_product_s_epilogue(half, many_bindings):
    layer = nn.Linear(16, 16)
    assert heavy(check(lambda x: F.gelu(layer(x)) + x, rand(2, 9, 16), half=half)) == ["gemm"]


@pytest.mark.parametrize("half", [False, True])
def test_convolutions_stay_channels_last_and_take_their_batch_norms(half, many_bindings):
    layers = [
        nn.Conv2d(8, 8, 3, padding=1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.Conv2d(8, 8, 1),
    ]
    norm = nn.BatchNorm2d(8).eval()
    norm.running_mean.normal_()

    def block(x):
        first = norm(layers[0](x)).relu()
        return (layers[2](norm(layers[1](first))) + first).relu()

    assert heavy(check(block, rand(1, 8, 6, 6), half=half)) == ["gemm", "depthwise", "gemm"]


def test_residual_and_norm_are_one_dispatch(many_bindings):
    norm = nn.LayerNorm(24)
    assert families(check(lambda x, y: norm(x + y), rand(5, 24), rand(5, 24))) == ["normalize"]


@pytest.mark.parametrize("half", [False, True])
def test_projections_merge_and_permutes_vanish(half):
    query, key, value, out = (
        nn.Linear(32, 32),
        nn.Linear(32, 32, bias=False),
        nn.Linear(32, 32),
        nn.Linear(32, 32),
    )

    def block(x):
        heads = [layer(x).view(2, 9, 2, 16).transpose(1, 2) for layer in (query, key, value)]
        return out(F.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(2, 9, 32))

    assert heavy(check(block, rand(2, 9, 32), half=half)) == ["gemm", "attention", "gemm"]


def written_out(query, key, value, mask):
    return (query @ key.transpose(-1, -2) / 4 + mask).softmax(-1) @ value


def decomposed(query, key, value, mask):
    scores = torch.bmm(query.flatten(0, 1), key.flatten(0, 1).mT).view(2, 3, 9, 12) + mask
    weights = scores.softmax(3)
    empty = (scores == -torch.inf).logical_not().any(-1, keepdim=True).logical_not()
    weights = torch.where(empty, torch.full_like(weights, 0), weights)
    return torch.bmm(weights.flatten(0, 1), value.flatten(0, 1))


def attention_inputs():
    mask = rand(2, 1, 9, 12)
    mask[1, 0, 4] = -torch.inf
    return rand(2, 3, 9, 16), rand(2, 3, 12, 16), rand(2, 3, 12, 16), mask


@pytest.mark.parametrize("function", [written_out, decomposed])
def test_attention_is_recognized(function, many_bindings):
    assert heavy(check(function, *attention_inputs())) == ["attention"]


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, m: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v, m: ((q @ k.mT + m) * 0.5).softmax(-1) @ v,
        lambda q, k, v, m: (q @ k.mT).softmax(-1).transpose(0, 1) @ v.transpose(0, 1),
    ],
)
def test_what_only_resembles_attention_is_left_alone(function):
    assert "attention" not in families(check(function, *attention_inputs()))


def test_independent_branches_share_a_stage():
    left, right = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
    x = rand(1, 8, 6, 6)
    delegate = record(lambda x: (left(x), right(x)), [x])
    assert len(delegate.compute_graph([to_array(x)]).stages[-1]) == 2


def test_a_shortcut_runs_beside_the_branch_that_takes_the_sum(many_bindings):
    first, second, shortcut = (nn.Conv2d(8, 8, size, padding=size // 2) for size in (3, 3, 1))
    x = rand(1, 8, 6, 6)

    def block(x):
        return (second(first(x)) + shortcut(x)).relu()

    assert heavy(check(block, x)) == ["gemm"] * 3
    stages = record(block, [x]).compute_graph([to_array(x)]).stages
    assert [len(stage) for stage in stages[-2:]] == [2, 1]


def test_half_precision_converts_on_the_gpu():
    x = rand(16, 16)
    layers = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    graph = record(layers, [x], half=True).compute_graph([to_array(x)])
    types = {
        (each.storage.place.name, str(each.storage.dtype))
        for node in graph.nodes
        for each in node.bindings
    }
    assert {("HOST", "float32"), ("ACTIVATION", "float16")} <= types
    assert ("HOST", "float16") not in types


def test_a_lookup_does_not_wait_for_a_position_that_others_read_too(many_bindings):
    table = rand(9, 64)

    def step(start):
        position = start + 1
        x = table[position]
        return x.softmax(1) + x + position, x.cumsum(1) * start

    start = torch.tensor([3])
    check(step, start)
    assert len(record(step, [start]).plan([to_array(start)]).executable.stages) == 2
