"""A convolution after nearest upsampling reads the small image."""

import pytest
import torch.nn.functional as F
from harness import check, rand


@pytest.fixture(autouse=True)
def for_any_size(retune):
    retune(least_doubled_products=0)


def convolutions(kernels):
    return sum("convolution" in each for each in kernels)


@pytest.mark.parametrize("half", [False, True])
def test_it_is_four_convolutions(half):
    weight, bias = rand(12, 16, 3, 3) / 8, rand(12)

    def layer(x):
        return F.conv2d(F.interpolate(x, scale_factor=2), weight, bias, padding=1).relu()

    assert convolutions(check(layer, rand(2, 16, 5, 7), half=half)) == 4


def test_a_single_row_by_size_with_another_reader_and_huge_taps(baseline, retune):
    retune(least_doubled_products=0)
    weight = rand(3, 8, 3, 3) * 3e3
    weight[1] = 6e4  # their sums are beyond float16

    def layer(x):
        large = F.interpolate(x, size=(2, 6))
        return F.conv2d(large, weight, padding=1), large

    assert convolutions(check(layer, rand(1, 8, 1, 3) / 100, half=True)) == 4


def test_other_scales_paddings_and_views_are_convolved_as_they_are():
    weight = rand(4, 8, 3, 3)

    def layers(x):
        large, stretched = (F.interpolate(x, scale_factor=each) for each in (2, 2.02))
        others = [F.conv2d(each, weight, padding=1) for each in (stretched, large.mT)]
        return F.conv2d(large, weight), *others

    assert convolutions(check(layers, rand(1, 8, 33, 33))) == 3
