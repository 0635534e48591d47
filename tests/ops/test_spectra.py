"""Fourier transforms agree with PyTorch's in float64, at every length and along any dimension."""

import pytest
import torch
from harness import check, rand
from numerics import check_spectra, noise, seeded_transform
from torch import fft

from vkdelegate.format.dtypes import DType
from vkdelegate.ops.probe import TensorSpec, probe


@pytest.mark.parametrize("length", [1, 143, 48])
def test_a_row_that_fits_takes_one_launch(length):
    assert f"fft {length}" in check_spectra(lambda z: [fft.fft(z)], noise(19, length))


def test_a_real_row_takes_half_the_points():
    kernels = check_spectra(lambda x, z: [fft.rfft(x), fft.irfft(z)], rand(7, 36), noise(7, 19))
    assert kernels.count("fft 18") == 2


def test_a_long_row_takes_two_steps(restrict):
    restrict(max_invocations=128, max_buffers=4, max_shared_bytes=16384, max_binding_bytes=1 << 16)
    kernels = check_spectra(lambda z: [fft.ifft(z)], noise(3, 4096))
    assert {name for name in kernels if "fft" in name} == {"fft 64"}


def test_a_real_signal_of_prime_length_has_a_real_mean():
    x = rand(2, 31) - 1
    check_spectra(lambda x: [fft.rfft(x)], x)
    check(lambda x: fft.rfft(x)[:, 0].angle(), x)


@pytest.mark.parametrize("seed", range(4))
def test_seeded_transforms(seed):
    check_spectra(*seeded_transform(seed))


def test_every_length_can_be_lowered():
    for length in [*range(1, 70), 3**7, 2 * 3 * 5 * 7 * 11 * 13, 65537, 1 << 24]:
        signal = TensorSpec((2, length), DType.FLOAT32)
        (spectrum,) = probe("aten._fft_r2c", (signal, (1,), 0, True))
        assert probe("aten._fft_c2r", (spectrum, (1,), 2, length)) == [signal]


@pytest.mark.parametrize(("size", "step"), [(8, 3), (2, 5), (20, 2)])
def test_overlapping_frames_add_up(size, step):
    frames = rand(2, 31, 3).unfold(1, size, step).clone()
    check(lambda x: torch.ops.aten.unfold_backward(x, (2, 31, 3), 1, size, step), frames)


def test_few_points_for_each_invocation(retune):
    retune(fft_points_per_invocation=4)
    check(lambda x, y: (torch.fft.rfft(x).abs(), torch.fft.fft(y).abs()), rand(2, 182), rand(3, 64))
