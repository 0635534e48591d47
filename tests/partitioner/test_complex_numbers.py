"""Complex values between real inputs and real results do not keep a model from the GPU."""

import pytest
import torch
from exporting import Exported, Wrap, assert_matches, export
from harness import rand

import vkdelegate
from vkdelegate.partitioner.complex_numbers import split_complex


def test_a_rotary_embedding_with_a_complex_table():
    table = torch.polar(torch.ones(16, 4), rand(16, 4))

    def rotate(self, x):
        pairs = torch.view_as_complex(x.transpose(1, 2).unflatten(-1, (-1, 2)))
        turns = table.to(x.device)[: pairs.shape[2]].view(1, 1, -1, 4)
        return torch.view_as_real(pairs * turns).transpose(1, 2).flatten(2)

    model, sizes = Wrap(rotate), (({1: torch.export.Dim("length", max=15)},),)
    program = torch.export.export(model, (rand(2, 5, 3, 8),), dynamic_shapes=sizes)
    exported = Exported(vkdelegate.export(program))
    assert exported.graph
    assert_matches(exported, model, (rand(2, 9, 3, 8),), (rand(2, 2, 3, 8),))
    assert [tensor.dtype for tensor in program.constants.values()] == [torch.complex64]


def test_every_form():
    def network(self, x, angle, rows):
        made = torch.complex(x, angle) - torch.polar(x[0], angle) * self.gain
        moved = torch.cat([made.T, -made.T[rows]])[1:].unsqueeze(0).expand(2, -1, -1)[1].clone()
        scaled = 0.5 * moved + x[:, 0] * moved * moved
        return scaled.real, scaled.imag, torch.view_as_real(made)

    model = Wrap(network, gain=torch.nn.Parameter(torch.randn(4, dtype=torch.complex64)))
    inputs = rand(3, 4), rand(3, 4), torch.tensor([3, 0])
    exported = export(model, *inputs)
    assert exported.graph
    assert_matches(exported, model, inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda z, x: z * 2,
        lambda z, x: (z * 1j).real,
        lambda z, x: (z + x).imag,
        lambda z, x: z.conj().imag,
        lambda z, x: (z * z).exp().real,
        lambda z, x: (z * x.double()).real,
        lambda z, x: torch.cat([z, x]).imag,
        lambda z, x: torch.complex(x, x[:1]).imag,
    ],
)
def test_other_forms_are_left_as_they_are(function):
    model = Wrap(lambda self, x: function(torch.polar(x, x), x))
    program = torch.export.export(model, (rand(3),)).run_decompositions()
    before = str(program.graph)
    split_complex(program)
    assert str(program.graph) == before
