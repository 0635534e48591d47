import pytest
import torch
from exporting import Wrap, assert_matches, export
from harness import check, rand
from torch import nn
from torch.export import Dim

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


def _every_kind(self, x, hidden, cell):
    by_time = x.transpose(0, 1)
    both, _ = self.both(x)
    return (
        both.reshape(-1, 8),
        self.projected(by_time, (hidden[..., :2], cell)),
        self.gru(x, hidden),
        self.plain(x[0]),
    )


def _sequences(batch, length):
    return rand(batch, length, 4), rand(2, batch, 4), rand(2, batch, 4)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_length_and_batch_may_vary():
    model = Wrap(
        _every_kind,
        both=nn.LSTM(4, 4, batch_first=True, bidirectional=True),
        projected=nn.LSTM(4, 4, num_layers=2, proj_size=2),
        gru=nn.GRU(4, 4, batch_first=True, bidirectional=True),
        plain=nn.RNN(4, 4, bias=False),
    ).eval()
    batch, length = Dim("batch", min=1, max=4), Dim("length", min=1, max=24)
    shapes = (({0: batch, 1: length}, {1: batch}, {1: batch}),)
    exported = export(model, *_sequences(3, 7), dynamic_shapes=shapes)
    assert [node.op for node in exported.graph.nodes].count("aten.lstm.input") == 2
    assert_matches(exported, model, _sequences(2, 3), _sequences(1, 1))


@pytest.mark.filterwarnings("error:.*assigned during export")
def test_an_automatic_length_stays_dynamic():
    model = Wrap(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(4, 4, batch_first=True)).eval()
    exported = export(model, rand(1, 9, 4), dynamic_shapes=(({1: Dim.AUTO},),))
    assert_matches(exported, model, (rand(1, 3, 4),))


def test_a_layer_that_is_taken_apart_has_all_its_steps():
    layer, x = nn.RNN(4, 4).eval(), rand(3, 1, 4)
    exported = export(layer, x, block=["rnn_tanh"])
    assert "aten.rnn_tanh.input" not in exported.ops
    assert_matches(exported, layer, (x,))
