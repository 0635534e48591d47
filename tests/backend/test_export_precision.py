import torch
from exporting import Exported, Wrap, assert_matches, export
from torch import nn

import vkdelegate
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Role

X = torch.linspace(-1, 1, 64).reshape(2, 32)


def export_half(model, *inputs, **options):
    return export(model, *inputs, precision="fp16", **options)


def halves(exported):
    """The operators that may round, in order."""
    nodes = [node for graph in exported.graphs for node in graph.nodes if node.half]
    return [node.op.split(".")[1] for node in nodes if not node.op.split(".")[1].endswith("_copy")]


def narrowed(exported, role=Role.CONSTANT):
    return {name for name, value in exported.held(role).items() if value.stored is DType.FLOAT16}


def test_weights_and_activations_are_half_and_vectors_are_not():
    model = nn.Sequential(nn.Embedding(9, 32), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    ids = torch.tensor([0, 8])
    exported = export_half(model, ids)
    assert halves(exported) == ["embedding", "linear", "relu", "linear"]
    assert narrowed(exported) == {"0.weight", "1.weight", "3.weight"}
    assert len(exported.weights[exported.held()["1.weight"].data_key]) == 32 * 32 * 2
    assert_matches(exported, model, (ids,), tolerance=5e-3)

    full = export(model, ids)
    assert not halves(full) and not narrowed(full)

    kept = export_half(model, ids, keep_fp32=["3", nn.Embedding])
    assert halves(kept) == ["linear", "relu"]
    assert narrowed(kept) == {"1.weight"}


def test_one_row_of_scores_is_not_rounded_into_a_tie():
    head = nn.Linear(32, 2, bias=False)
    head.weight.data = torch.zeros(2, 32).index_fill(1, torch.tensor([0]), -16.0)
    head.weight.data[1, 1] = -(2**-10)
    model = Wrap(lambda self, x: (self.head(x) + 1).argmax(1), head=head)
    exported = export_half(model, X[:1])
    assert not halves(exported) and narrowed(exported) == {"head.weight"}
    assert vkdelegate.load(exported.data)(X[:1]).tolist() == [1]
    assert "linear" in halves(export_half(model, X))


def test_a_kept_module_adds_to_a_residual_stream_without_overflow():
    def function(self, x):
        x = x + self.loud(x)
        x = x + self.quiet(self.norm(x))
        return self.norm(x)

    model = Wrap(function, loud=nn.Linear(32, 32), quiet=nn.Linear(32, 32), norm=nn.LayerNorm(32))
    model.loud.weight.data.fill_diagonal_(6e4)
    exported = export_half(model, X * 4, keep_fp32=["loud"])
    assert halves(exported) == ["native_layer_norm", "linear", "native_layer_norm"]
    assert_matches(exported, model, (X * 4,), tolerance=5e-3)


def test_angles_stay_float32_until_they_are_bounded():
    def function(self, x, positions, time):
        angles = positions.float()[:, None] @ self.frequencies
        return self.layer(x * angles.cos() + (time * self.frequencies).sin())

    frequencies = torch.logspace(0, -3, 32)[None]
    model = Wrap(function, frequencies=frequencies, layer=nn.Linear(32, 4))
    inputs = (X, torch.tensor([999, 2047]), torch.tensor(998.7))
    exported = export_half(model, *inputs)
    assert sorted(halves(exported)) == ["add", "cos", "linear", "mul", "sin"]
    assert_matches(exported, model, inputs, tolerance=5e-3)


def test_the_inside_of_a_hand_written_norm_stays_float32():
    def function(self, x):
        rms = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        centred = x - x.mean(-1, keepdim=True)
        layer = centred / ((centred * centred).mean(-1, keepdim=True) + 1e-3).sqrt()
        return self.layer(rms + layer)

    model = Wrap(function, layer=nn.Linear(32, 4))
    exported = export_half(model, X)
    assert halves(exported) == ["mul", "div", "add", "linear"]
    assert_matches(exported, model, (X * 50 + 300,), (X * 1e-3,), tolerance=5e-3)


def test_constants_beyond_half_and_what_is_made_of_them_stay_float32():
    def function(self, x, mask):
        weights = torch.softmax(x + mask * -1e5, -1)
        return weights @ self.ordinary, weights @ self.huge, weights @ self.tiny * 1e4 * 1e4

    ordinary = torch.rand(32, 4)
    model = Wrap(function, ordinary=ordinary, huge=ordinary * 1e6, tiny=ordinary * 1e-8)
    inputs = (X, (X > 0.5).float())
    exported = export_half(model, *inputs)
    assert halves(exported) == ["_softmax", "matmul"]
    assert narrowed(exported) == {"ordinary"}
    assert_matches(exported, model, inputs, tolerance=5e-3)


def test_a_value_stays_wide_across_an_operator_on_the_cpu():
    model = Wrap(lambda self, x, mask, t: ((mask * 1e5).relu() + x, (t * 3).relu().sin()))
    exported = export_half(model, X, X.abs(), X * 300, block="relu")
    assert halves(exported) == ["sin"]


def test_a_cache_is_half_and_an_accumulator_is_not():
    def function(self, x):
        self.cache[:2] = x
        self.total.add_(x * 0.001)
        return x @ self.cache.T, self.total * 2

    model = Wrap(function, cache=torch.zeros(4, 32), total=torch.ones(2, 32))
    exported = export_half(model, X)
    assert narrowed(exported, Role.STATE) == {"cache"}
    assert_matches(exported, model, *[(X * 0.4,)] * 20, tolerance=2e-3)


def test_methods_agree_on_how_state_is_stored():
    def write(self, positions):
        self.table.copy_(positions.float())
        return positions + 1

    def trace(function, example):
        return torch.export.export(Wrap(function, table=torch.zeros(2, 32)), (example,))

    methods = {"read": trace(lambda self, x: self.table + x, X), "write": trace(write, X.long())}
    data = vkdelegate.export(methods, precision="fp16")
    for method in methods:
        exported = Exported(data, method)
        assert exported.held(Role.STATE)["table"].stored is None
        assert not halves(exported)
