"""Passes over memory that need not exist. The kernels that ran show that each is gone."""

import pytest
import torch
import torch.nn.functional as F
from exporting import Wrap, assert_matches, export
from harness import check, rand, record, to_array
from torch import nn

import vkdelegate
from vkdelegate.format.tuning import ProductTile

pytestmark = pytest.mark.usefixtures("many_bindings")


def families(kernels):
    """Without the copy of the input."""
    return [kernel.split()[0].split(".")[0].removesuffix("_portable") for kernel in kernels[1:]]


def channels_last(*shape):
    return rand(shape[0], *shape[2:], shape[1])


def on_images(function):
    return lambda x: function(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def test_a_dense_block_joins_nothing(matrix_units):
    layers = [(rand(16 + 8 * at, 1, 1), nn.Conv2d(16 + 8 * at, 8, 1)) for at in range(4)]
    stem, grow = nn.Conv2d(8, 16, 1), nn.Conv2d(8, 8, 1)

    def block(x):
        features = [stem(x)]
        for scale, convolve in layers:
            features.append(grow(convolve((torch.cat(features, 1) * scale).relu())))
        return torch.cat(features, 1).amax(1, keepdim=True)

    kernels = check(on_images(block), channels_last(2, 8, 5, 7), half=True)
    assert families(kernels) == ["gemm_cooperative"] * 8 + ["reduce"]
    assert sum(".sourced" in kernel for kernel in kernels[1:]) == 4


@pytest.mark.parametrize("half", [False, True])
def test_a_skip_connection_is_made_in_its_place(half):
    down, inner, up = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1), nn.ConvTranspose2d(8, 16, 2, 2)

    def network(x):
        skip = down(x).relu()
        return torch.cat([up(inner(F.max_pool2d(skip, 2))), skip], 1).amax(1, keepdim=True)

    kernels = check(on_images(network), channels_last(1, 8, 6, 10), half=half)
    assert "pointwise" not in families(kernels)
    assert not any("convolution" in kernel for kernel in kernels)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_joins_that_share_only_some_parts(dim):
    def network(x, y):
        a, b, c, d = x.sin(), y.cos(), x.softmax(-1), (x * x).narrow(dim, 0, 3).exp()
        b = b.narrow(dim, 0, 2).tanh()
        joins = [a, b], [b, c], [a, b, c], [a, c, d], [d, a, b, c], [b, b, d], [b, a]
        return [torch.cat(parts, dim).cumsum(dim) for parts in joins], a @ c.mT, b.sum()

    check(network, rand(4, 4, 4), rand(4, 4, 4))


def test_a_join_that_is_changed_afterwards_leaves_its_parts_alone():
    def network(x):
        a, b = x.softmax(0), x[:, :3].softmax(1)
        joined = torch.cat([a, b], 1)
        return joined.index_fill(1, torch.tensor([0, 9]), 7.0), torch.cat([a, b, a], 1), a.sum(0)

    check(network, rand(6, 8))


@pytest.mark.parametrize(
    "product",
    [nn.Conv2d(24, 16, 1), nn.Conv2d(24, 16, 3, padding=1), nn.Conv2d(24, 16, 3, 2)],
    ids=["1x1", "3x3", "strided"],
)
def test_a_gate_folds_into_the_product_after_it(matrix_units, product):
    def network(x):
        return product(x * x.mean((2, 3), keepdim=True).sigmoid())

    kernels = check(on_images(network), channels_last(2, 24, 5, 7), half=True)
    assert families(kernels) == ["reduce", "gemm_cooperative"]
    assert ".sourced" in kernels[-1]


@pytest.mark.parametrize("run", [2, 3])
def test_a_product_reads_a_source_whose_runs_are_no_multiple_of_four(matrix_units, run):
    x, weight = rand(17, 8, run), rand(16, 8 * run)
    kernels = check(lambda x: F.linear((x * x.amax(2, True)).flatten(1), weight), x, half=True)
    assert ".sourced" in kernels[-1]


def test_a_product_leaves_a_transposition_to_a_pass_of_its_own(matrix_units):
    head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 36, 16))
    kernels = check(lambda x: head(x.permute(0, 3, 1, 2)), channels_last(17, 32, 12, 12), half=True)
    assert not any(".sourced" in kernel for kernel in kernels)


def test_a_product_that_reads_a_source_reports_its_overflow(matrix_units):
    x, weight = rand(2, 3, 9, 16), rand(2, 3, 16, 8) / 100
    assert ".sourced" in check(lambda x: (x * x.amax(3, True)) @ weight, x, half=True)[-1]
    delegate = record(lambda x: (x * x.amax(3, True)) @ weight, [x], half=True)
    with pytest.raises(vkdelegate.InputError, match="65,504"):
        delegate.run([to_array(torch.full_like(x, 300))])


@pytest.mark.parametrize("splits", [2, 3, 12])
def test_split_products_add_themselves_up(matrix_units, retune, splits):
    retune(splits=(splits,), cooperative_tiles=(ProductTile(32, 32, 32, 2, 2),))
    x, weights, bias = rand(2, 21, 400).half(), rand(2, 400, 24).half(), rand(24).half()
    delegate, arrays = record(lambda x: (x @ weights + bias).relu(), [x]), [to_array(x)]
    kernels = check(lambda x: (x @ weights + bias).relu().float(), x, tolerance=2e-3)
    assert families(kernels) in ([], ["gemm_cooperative"]) and ".split" in kernels[-1]
    assert len({delegate.run(arrays)[0].tobytes() for _ in range(3)}) == 1


@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("form", [{"num_layers": 2}, {"bidirectional": True}], ids=str)
def test_a_recurrent_step_is_one_dispatch_and_shares_its_stage(retune, kind, batch, form):
    retune(splits=(1,))
    layer, x = kind(8, 64, **form), rand(36, batch, 8)
    assert len(check(lambda x: layer(x)[0], x)) <= 2 * 36 + 20  # input projections and copies
    assert len(record(lambda x: layer(x)[0], [x]).compute_graph([to_array(x)]).stages) <= 54


@pytest.mark.parametrize(
    "kernel",
    [lambda x: x.softmax(-1), lambda x: x.cumsum(-1), lambda x: x @ x[:8]],
    ids=["softmax", "cumsum", "product"],
)
def test_any_kernel_can_combine_four_neighbouring_results(kernel):
    x, bias = rand(9, 8), rand(2)

    def network(x):
        y = kernel(x)
        return y[:, 0::4] * y[:, 3::4] + bias

    check(network, x)
    assert record(network, [x]).compute_graph([to_array(x)]).nodes[-1].step.sink.code.is_gated


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("rows", [1, 3, 21])
def test_a_gated_unit_is_the_sink_of_one_product(retune, rows, half):
    retune(splits=(1,))
    gate, up, both = nn.Linear(24, 40, bias=False), nn.Linear(24, 40), nn.Linear(24, 48)

    def halves(x):
        value, opening = both(x).split([24, 24], -1)
        return value * F.gelu(opening)

    for unit in (lambda x: F.silu(gate(x)) * up(x), halves):

        def network(x, unit=unit):
            return unit(x).softmax(-1)

        x = rand(1, rows, 24)
        kernels = check(network, x, half=half)
        assert kernels[-2].startswith(("gemm", "matvec")) and len(kernels) <= 3  # with a copy
        product = record(network, [x], half).compute_graph([to_array(x)]).nodes[-2]
        assert product.step.sink.code.is_gated


def test_a_gated_unit_may_have_other_readers_and_unequal_parts():
    layer = nn.Linear(8, 16)

    def network(x):
        whole = layer(x)
        value, opening = whole.split([8, 8], -1)
        wide, one = layer(x.cos()).split([15, 1], -1)
        return whole, value, value * opening.sigmoid(), wide * one.sigmoid()

    check(network, rand(5, 8))


@pytest.mark.parametrize("teams", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(6, 6, 7, padding=3, groups=6),
        nn.Conv2d(8, 8, 5, 2, padding=(2, 0), groups=8),
        nn.Conv2d(8, 8, (9, 2), groups=8),
    ],
    ids=str,
)
def test_large_depthwise_windows_run_in_strips(retune, layer, teams):
    retune(most_strips_for_teams=1 << 20 if teams else 0)
    kernels = check(lambda x: F.gelu(layer(x)), rand(2, layer.in_channels, 10, 9))
    (name,) = [kernel for kernel in kernels if kernel.startswith("depthwise_strips")]
    assert ("team" in name) == teams


def test_scaled_queries_and_two_biases_are_still_flash_attention():
    def windows(query, key, value, bias, mask):
        scores = (query * 0.25) @ key.mT + bias
        scores = (scores.view(2, 3, 2, 9, 9) + mask).view(6, 2, 9, 9)
        return scores.softmax(-1) @ value

    operands = [rand(6, 2, 9, 8) for _ in range(3)]
    kernels = check(windows, *operands, rand(2, 9, 9), rand(3, 1, 9, 9))
    assert [name for name in families(kernels) if name != "pointwise"] == ["attention"]


def test_a_bias_may_widen_the_scores_of_attention():
    def attention(query, key, value, bias):
        return (query @ key.mT + bias).softmax(-1) @ value

    check(attention, rand(9, 8).half(), rand(9, 8).half(), rand(9, 8), rand(9, 9), tolerance=2e-3)


@pytest.mark.parametrize(
    "scores",
    [lambda x, y: x @ y.mT * 1e-4, lambda x, y: (x * 1e-4) @ y.mT],
    ids=["scaled after", "scaled before"],
)
def test_flash_attention_narrows_no_query_that_is_too_large(matrix_units, scores):
    model = Wrap(lambda _, query, key, value: scores(query, key).softmax(-1) @ value)
    inputs = rand(2, 9, 32) * 1e5, rand(2, 9, 32) / 64, rand(2, 9, 32)
    with pytest.warns(UserWarning, match="Kept in float32"):
        exported = export(model, *inputs, precision="fp16")
    assert_matches(exported, model, inputs, tolerance=1e-2)


def test_a_bias_goes_to_the_product_before_it_and_not_to_the_norm_after():
    layers, x = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32)), rand(8, 16)
    norm = record(layers, [x], half=True).compute_graph([to_array(x)]).nodes[-1].step
    assert [str(storage.dtype) for storage in norm.source.storages] == ["float16"]


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(48, 48, 12), (18, 30, 6), (8, 16, 8)])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_narrow_groups_share_a_tile(matrix_units, kind, inputs, outputs, groups):
    layer, x = kind(inputs, outputs, 3, 2, groups=groups), rand(2, inputs, 7, 6)
    check(layer, x, half=True)
    steps = [each.step for each in record(layer, [x], half=True).compute_graph([to_array(x)]).nodes]
    (product,) = [step for step in steps if step.shader.startswith("gemm")]
    assert product.inputs["b"].shape[1] <= 2 < groups
