import pytest
import torch
from exporting import Wrap, assert_matches, export
from harness import check, rand
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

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


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_length_and_batch_may_vary():
    def forward(self, x, hidden):
        by_time = x.transpose(0, 1)
        return self.lstm(by_time, (hidden[..., :2], hidden)), self.gru(x)[0].flatten(1)

    lstm = nn.LSTM(4, 4, num_layers=2, proj_size=2)
    model = Wrap(forward, lstm=lstm, gru=nn.GRU(4, 4, batch_first=True, bidirectional=True)).eval()
    batch, length = Dim("batch", min=1, max=4), Dim("length", min=1, max=24)
    shapes = (({0: batch, 1: length}, {1: batch}),)
    exported = export(model, rand(3, 7, 4), rand(2, 3, 4), dynamic_shapes=shapes)
    assert {"aten.lstm.input", "aten.gru.input"} <= {node.op for node in exported.graph.nodes}
    assert_matches(exported, model, (rand(1, 2, 4), rand(2, 1, 4)))


@pytest.mark.filterwarnings("error:.*assigned during export")
def test_an_automatic_length_stays_dynamic(baseline):
    lstm = nn.LSTM(4, 4, batch_first=True, bidirectional=True)
    model = Wrap(lambda self, x: self.lstm(x)[0], lstm=lstm).eval()
    exported = export(model, rand(1, 9, 4), dynamic_shapes=(({1: Dim.AUTO},),))
    assert_matches(exported, model, (rand(1, 3, 4),))


def test_a_layer_that_is_taken_apart_has_all_its_steps():
    layer, x = nn.RNN(4, 4).eval(), rand(3, 1, 4)
    exported = export(layer, x, block=["rnn_tanh"])
    assert "aten.rnn_tanh.input" not in exported.ops
    assert_matches(exported, layer, (x,))


def test_packed_sequences_stop_at_their_lengths():
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        both, last = self.lstm(packed)
        again, hidden = self.gru(packed, x[None, :, 0] * 2)
        whole, _ = pad_packed_sequence(again, total_length=x.shape[1], padding_value=2)
        return pad_packed_sequence(both, batch_first=True), last, whole, hidden

    model = Wrap(forward, lstm=nn.LSTM(4, 4, bidirectional=True), gru=nn.GRU(4, 4)).eval()
    x, shapes = rand(3, 4, 4), (({1: Dim.AUTO}, None),)
    exported = export(model, rand(3, 6, 4), torch.tensor([6, 6, 1]), dynamic_shapes=shapes)
    assert_matches(exported, model, (x, torch.tensor([2, 1, 3])), (x, torch.tensor([4, 4, 2])))
    with exported.load() as loaded:
        for bad in 0, 5:
            with pytest.raises(vkdelegate.InputError):
                loaded(x, torch.tensor([2, bad, 1]))


def test_the_data_of_a_packed_sequence_is_refused():
    model = Wrap(lambda self, x: pack_padded_sequence(x, [2, 1]).data.sum())
    with pytest.raises(vkdelegate.ExportError, match="Unpack it first"):
        export(model, rand(2, 2, 4))
