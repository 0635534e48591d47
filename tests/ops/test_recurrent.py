import pytest
import torch
from harness import check, rand
from torch import nn

import vkdelegate


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 4, "bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {"batch_first": True}),
        (nn.RNN, {"nonlinearity": "relu", "bias": False}),
    ],
)
def test_layers(kind, options):
    layer = kind(5, 8, **options).eval()
    x = rand(3, 4, 5)
    with torch.no_grad():
        state = layer(x)[1]
    if kind is nn.LSTM:
        check(lambda x, *state: layer(x, state), x, *state)
    else:
        check(layer, x, state)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_layers_export_whole(kind):
    layer, x = kind(5, 8).eval(), rand(4, 2, 5)
    program = vkdelegate.export(layer, x)
    assert f"aten.{kind.__name__.lower()}.input".encode() in program
    torch.testing.assert_close(vkdelegate.load(program)(x), layer(x))
