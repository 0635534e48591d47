import pytest
import torch
from harness import check, rand
from torch import nn

from vkdelegate.format.tuning import PATCH_TILES

CASES = {
    "ragged": (lambda: nn.Conv2d(32, 42, 3, padding=1), (2, 32, 19, 11)),
    "no padding": (lambda: nn.Conv2d(16, 8, (2, 4)), (1, 16, 9, 20)),
    "wide padding": (lambda: nn.Conv2d(16, 5, (1, 3), padding=(2, 4)), (3, 16, 2, 3)),
    "3-D": (
        lambda: nn.Conv3d(16, 32, (3, 2, 3), (2, 1, 1), (2, 0, 1), (2, 1, 1)),
        (2, 16, 5, 4, 9),
    ),
}


@pytest.fixture(autouse=True)
def prefers_patches(matrix_units, retune):
    retune(window_load_microseconds=1e3, patch_tiles=PATCH_TILES[2:3], splits=(1,))


def launches(*arguments):
    return [name for name in check(*arguments, half=True) if "convolution_patches" in name]


@pytest.mark.parametrize("case", CASES)
def test_taps_share_a_patch_of_the_image(case):
    make, shape = CASES[case]
    assert launches(make(), rand(*shape))


def test_channels_are_split_over_workgroups(retune):
    retune(splits=(1, 4), cores=1000, dispatch_microseconds=0.0)
    (name,) = launches(nn.Conv2d(80, 8, 3, padding=1), rand(1, 80, 5, 5))
    assert "split" in name


def test_an_image_beyond_a_binding_goes_in_bands(restrict):
    restrict(max_binding_bytes=16 << 10)
    assert len(launches(nn.Conv2d(16, 8, 3, padding=1), rand(1, 16, 50, 16))) > 1


def test_weights_may_be_inputs_and_nan_stays_under_its_taps():
    image = rand(1, 16, 9, 9)
    image[0, 3, 8, 8] = torch.nan
    assert launches(torch.conv2d, image, rand(8, 16, 3, 3))


def test_strided_convolutions_are_plain_products():
    assert not launches(nn.Conv2d(16, 8, 3, stride=(1, 2)), rand(1, 16, 9, 9))


def test_filters_beyond_a_binding_are_plain_products(restrict):
    restrict(max_binding_bytes=4096)
    image, weight = rand(1, 16, 4, 4), rand(1, 16, 3, 3)
    assert not launches(lambda x, w: torch.conv2d(x, w.expand(16, -1, -1, -1)), image, weight)
