"""Models with complex numbers and Fourier transforms are one delegate."""

import numpy as np
import pytest
import torch
from exporting import Exported, Wrap, assert_matches, export
from harness import rand
from numerics import noise
from torch import nn
from torch.export import Dim

import vkdelegate


def log_mel():
    def forward(self, wave):
        spectrum = torch.stft(wave, 40, 16, window=torch.hann_window(40), return_complex=True)
        return (self.bank(spectrum.abs().square().mT).abs() + 0.1).log()

    return Wrap(forward, bank=nn.Linear(21, 8, bias=False))


def masked_spectrum():
    def forward(self, wave):
        window = torch.hann_window(40)
        spectrum = torch.stft(wave, 40, 16, window=window, return_complex=True)
        return torch.istft(spectrum * self.mask(spectrum.abs()).sigmoid(), 40, 16, window=window)

    return Wrap(forward, mask=nn.Conv1d(21, 21, 1))


def test_a_log_mel_keeps_float32_under_fp16(baseline):
    model, wave = log_mel(), torch.sin(torch.arange(320.0))[None] * 30 + rand(1, 320) / 100
    exported = export(model, wave, precision="fp16")
    assert not any(node.half for node in exported.graph.nodes)
    assert_matches(exported, model, (wave,), tolerance=1e-3)


def test_a_masked_spectrum_of_any_length_on_any_device(baseline):
    model, sizes = masked_spectrum(), (({1: Dim("samples", min=64, max=999)},),)
    exported = export(model, rand(1, 320), dynamic_shapes=sizes)
    assert exported.graph
    assert_matches(exported, model, (rand(1, 203),))


def test_a_rotary_embedding_with_a_complex_table():
    table = torch.polar(torch.ones(16, 4), rand(16, 4))

    def rotate(self, x):
        pairs = torch.view_as_complex(x.transpose(1, 2).unflatten(-1, (-1, 2)))
        turns = table.to(x.device)[: pairs.shape[2]].view(1, 1, -1, 4)
        return torch.view_as_real(pairs * turns).transpose(1, 2).flatten(2)

    model, sizes = Wrap(rotate), (({1: Dim("length", max=15)},),)
    exported = export(model, rand(2, 5, 3, 8), dynamic_shapes=sizes)
    assert exported.graph
    assert_matches(exported, model, (rand(2, 9, 3, 8),), (rand(2, 2, 3, 8),))


@pytest.fixture(scope="module")
def accumulator():
    def forward(self, z):
        self.total.add_(z.conj() * self.gain + (2 - 1j))
        return self.total * 1j, z.conj().imag, torch.full((2,), 3j) + z[0]

    model = Wrap(forward, gain=nn.Parameter(noise(3)), total=torch.zeros(3, dtype=torch.complex64))
    return model, vkdelegate.export(model, noise(3))


def test_inputs_weights_state_numbers_and_results(accumulator):
    model, data = accumulator
    assert Exported(data).graph
    assert_matches(Exported(data), model, (noise(3),), (noise(3),))


def test_arrays_and_device_tensors(accumulator):
    z = np.array([1 + 2j, 3j, -4])
    with vkdelegate.load(accumulator[1]) as loaded:
        expected = np.full(2, 1 + 5j, np.complex64)
        np.testing.assert_array_equal(loaded(z)[2], expected, strict=True)
        np.testing.assert_array_equal(loaded(loaded.to_device(z))[2].numpy(), expected, strict=True)
        with pytest.raises(vkdelegate.InputError, match="must be complex64, but got float64"):
            loaded(z.real)
        with pytest.raises(vkdelegate.InputError, match="cannot hold"):
            loaded(z * 1e300)


def test_a_spectrum_may_come_from_the_cpu():
    model, x = Wrap(lambda self, x: torch.fft.rfft(x + 1) * 1j), rand(2, 8)
    exported = export(model, x, block=["_fft_r2c"])
    assert exported.on_cpu == ["aten::_fft_r2c.out"]
    assert_matches(exported, model, (x,))
