"""A layer norm runs inside the product that follows it, where that has few rows."""

import pytest
import torch
from harness import check, rand
from torch.nn.functional import layer_norm, linear


@pytest.mark.parametrize(
    ("rows", "depth", "half"), [(1, 512, True), (3, 4100, False), (4, 8, False)]
)
def test_a_layer_norm_joins_the_next_product(rows, depth, half, level):
    gain, bias, weight = rand(depth), rand(depth), rand(22, depth)

    def layer(x):
        return linear(layer_norm(x, [depth], gain, bias), weight)

    kernels = " ".join(check(layer, rand(rows, depth) + 3, half=half))
    assert "standardized" in kernels and "layer_norm" not in kernels


def test_layer_norms_of_other_forms():
    gain, weight = rand(64), rand(9, 64)

    def layers(x):
        unit = layer_norm(x, [64], gain)
        return (
            linear(layer_norm(x, [64]), weight),
            linear(unit[-1:], weight),
            unit,
            linear(layer_norm(x, [2, 64]), weight),
            linear(layer_norm(torch.ones_like(x), [64], None, gain), weight),
        )

    assert " ".join(check(layers, rand(2, 64))).count("standardized") == 3


def test_a_large_mean_costs_no_precision():
    x, weight = torch.randint(-8, 8, (1, 256)) / 8 + 4096.0, rand(8, 256)
    check(lambda x: linear(layer_norm(x, [256]), weight), x, tolerance=1e-3)
