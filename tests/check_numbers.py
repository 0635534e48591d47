"""Sweeps of Fourier transforms, complex numbers and float64. They compile too many shaders for
`make test`, which has a sample of each."""

import pytest
import torch
import torch.nn.functional as F
from exporting import Wrap, assert_matches, export
from harness import rand
from numerics import (
    check_doubles,
    check_each,
    check_spectra,
    doubles,
    noise,
    seeded_transform,
    spread,
)
from torch import fft
from torch.export import Dim

from vkdelegate.ops.complex_functions import FUNCTIONS

UNARY = (
    "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh sigmoid round trunc floor ceil sign reciprocal"
)


@pytest.mark.parametrize("length", [2, 17, 400, 1024, 2187, 4099, 30030, 65537])
def test_every_kind_of_length(length):
    def transforms(z, x):
        return fft.fft(z), fft.rfft(x), fft.irfft(z[:, : length // 2 + 1], length)

    check_spectra(transforms, noise(3, length), rand(3, length))


@pytest.mark.parametrize("seed", range(4, 24))
def test_seeded_transforms(seed, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_FEATURES", "baseline" if seed % 2 else "all")
    check_spectra(*seeded_transform(seed))


@pytest.mark.parametrize("name", UNARY.split())
def test_functions_of_float64(name):
    check_doubles(getattr(torch, name), torch.cat([spread(200, 300), spread(400, 3)]), ulps=4)


@pytest.mark.parametrize("name", ["pow", "atan2", "hypot", "copysign", "fmin"])
def test_functions_of_two_in_float64(name):
    check_doubles(getattr(torch, name), spread(30, 3)[:, None], spread(30, 2))


def test_remainders_in_float64():
    def forms(a, b):
        return a.fmod(b), a % b, a // b, a.div(b, rounding_mode="trunc")

    check_doubles(
        forms,
        torch.cat([doubles(40) * 1e6, torch.arange(-4, 5)])[:, None],
        torch.tensor([-3, 0.1, 2]).double(),
        ulps=0,
    )


def test_rows_of_float64():
    def forms(x, w):
        norms = x.softmax(1), x.log_softmax(0), F.layer_norm(x, (70,), x[0]), x.norm(3, 1)
        return *norms, x.prod(0), x.cumprod(1), x.std(), F.linear(x, w, w[:, 0]), x.topk(3)[0]

    check_each(forms, doubles(3, 70), doubles(2, 70), relative=1e-13, absolute=1e-14)


def test_every_option_of_stft_and_istft():
    window = torch.hamming_window(16)

    def forward(self, x, z):
        def spectrum(signal, **options):
            return torch.stft(signal, 16, **{"window": window, "return_complex": True} | options)

        def signal(frames, **options):
            return torch.istft(frames, 16, **{"window": window} | options)

        return (
            spectrum(x[0], window=window[:11], win_length=11, center=False, normalized=True),
            spectrum(x, hop_length=5, onesided=False, pad_mode="constant"),
            spectrum(x * 1j, pad_mode="circular"),
            signal(z[0, :9], center=False, normalized=True),
            signal(z, window=window[:11], win_length=11, length=17),
            signal(z, hop_length=1, return_complex=True),
        )

    inputs = rand(2, 50), noise(2, 16, 7)
    assert_matches(export(Wrap(forward), *inputs), Wrap(forward), inputs, tolerance=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.cfloat, 1e-5), (torch.cdouble, 1e-13)])
def test_complex_functions_in_every_quadrant_and_on_the_branch_cuts(dtype, tolerance):
    cuts = torch.tensor([-2 + 0j, 2 + 0j, 2j, -2j, -0.5 + 0j, 1e-4 - 1e-4j, 30 + 1j])
    z = torch.cat([noise(40) * 2, cuts, cuts.conj_physical()])
    check_each(
        lambda z: [getattr(torch, name)(z) for name in FUNCTIONS],
        z.to(dtype),
        relative=tolerance,
        absolute=tolerance,
    )


def test_complex_reductions_and_products():
    def forms(z, w):
        return z @ w, z.sum(0), z.mean(), z.cumsum(1), z.prod(1), z.var(0), z.norm(), z.any(1)

    check_each(forms, noise(3, 5), noise(5, 2))


def test_frames_of_odd_length_and_the_frequencies_of_a_dynamic_one():
    def forward(self, z):
        frames = z.shape[1]
        scaled = z * torch.fft.fftfreq(frames, 0.5) + torch.fft.rfftfreq(2 * frames - 1)
        return torch.istft(scaled, 5, 2, window=torch.hamming_window(5))

    model = Wrap(forward)
    exported = export(model, noise(3, 6), dynamic_shapes=(({1: Dim.DYNAMIC},),))
    assert_matches(exported, model, (noise(3, 9),))


def test_a_complex_selection_by_data():
    model, z = Wrap(lambda self, z: z[z[:, 0].real > 0] * 2), noise(9, 2)
    assert_matches(export(model, z), model, (z,), (-z,))


def test_an_inverse_that_float32_would_get_wrong():
    def forward(self, a):
        return a.inverse().float(), torch.linalg.solve(a, a[0]).float()

    hilbert = 1 / (torch.arange(5.0)[:, None] + torch.arange(1, 6)).double()
    with pytest.warns(UserWarning, match="linalg_inv_ex"):
        assert_matches(export(Wrap(forward), hilbert), Wrap(forward), (hilbert,), tolerance=1e-6)
