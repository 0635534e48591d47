import pytest
import torch
from harness import check, rand
from torch import nn


@pytest.fixture(autouse=True)
def takes_any_size(restrict, retune):
    restrict(fragment=None)
    retune(least_winograd_channels=0, least_winograd_blocks=0)


def is_direct(kernels):
    return any("convolution" in name for name in kernels)


@pytest.mark.parametrize(
    ("padding", "shape", "half"),
    [(1, (2, 8, 6, 8), False), ((0, 2), (1, 5, 7, 9), False), (1, (1, 8, 1, 3), True)],
)
def test_a_3x3_convolution_is_sixteen_products(padding, shape, half):
    layer = nn.Conv2d(shape[1], 7, 3, padding=padding)
    assert not is_direct(check(layer, rand(*shape), half=half))


def test_nan_stays_under_its_taps():
    image = rand(1, 8, 6, 8)
    image[0, 3, 2, 5] = torch.nan
    assert not is_direct(check(nn.Conv2d(8, 7, 3, padding=1), image))


@pytest.mark.parametrize("layer", [nn.Conv2d(8, 8, 3, dilation=2), nn.ConvTranspose2d(8, 8, 3)])
def test_other_windows_are_direct(layer):
    assert is_direct(check(layer, rand(1, 8, 6, 8)))


def test_taps_whose_sum_is_beyond_half():
    weight = (rand(4, 8, 3, 3) * 3e3).half()
    weight[1] = 6e4
    assert not is_direct(check(lambda x: torch.conv2d(x, weight), (rand(1, 8, 6, 8) / 100).half()))
