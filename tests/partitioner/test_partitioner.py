from dataclasses import replace

import pytest
import torch
from exporting import Wrap, assert_matches, export, lower
from torch import nn

from vkdelegate import ExportError, VulkanPartitioner
from vkdelegate.errors import UnsupportedError
from vkdelegate.format.graph import Role
from vkdelegate.ops import OPERATORS

ROUTES = ("to_edge", "transform_and_lower")
X = torch.linspace(-2, 2, 8).reshape(2, 4)


def reasons(partitioner):
    return {refusal.op: refusal.reason for refusal in partitioner.report.refused}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.mark.whole_model
@pytest.mark.parametrize("route", ROUTES)
def test_the_mnist_cnn_is_one_delegate(route):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(6272, 1024), nn.ReLU(), nn.Linear(1024, 10)),
    )
    images = torch.randn(64, 1, 28, 28)
    exported = lower(model, images, route=route)
    assert [exported.graph.values[index].name for index in exported.graph.inputs] == ["input"]
    assert_matches(exported, model, (images,))


@pytest.mark.parametrize("route", ROUTES)
def test_an_allow_list_sends_only_the_products_and_their_weights(route):
    model, partitioner = mlp(), VulkanPartitioner(allow=["linear"])
    exported = lower(model, X, route=route, partitioner=partitioner)
    assert exported.on_cpu == ["aten::relu.out"]
    assert [len(graph.inputs) for graph in exported.graphs] == [1, 1]
    assert_matches(exported, model, (X,))
    (refusal,) = partitioner.report.by_reason()["the operator is not on the allow list"]
    assert (refusal.op, refusal.layer) == ("aten.relu", "1")
    assert "in 2 delegates" in str(partitioner.report)
    assert "CPU: 1 call\n  because the operator is not on" in str(partitioner.report)


def test_blocking_an_operator_blocks_what_it_decomposes_into():
    exported = export(mlp(), X, block=torch.ops.aten.linear)
    assert exported.ops == ["aten.relu"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precison": "fp16"}, "Unknown option 'precison'"),
        ({"precision": "fp8"}, "'fp32' or 'fp16'"),
        ({"allow": ["matmull"]}, "'matmull' is not an operator"),
        ({"block": ["aten.add.Nothing"]}, "not an operator"),
        ({"keep_fp32": [nn.ReLU()]}, "paths and classes"),
        ({"external_weights": "../weights"}, "without its folder"),
    ],
)
def test_a_bad_option_is_an_error(options, message):
    with pytest.raises(ExportError, match=message):
        VulkanPartitioner(**options)


def test_each_refusal_has_its_reason():
    def function(self, x):
        deep = x.reshape(2, 4, 1, 1, 1, 1, 1, 1, 1).neg().reshape(2, 4)
        return x.double().tanh().float() + deep

    partitioner = VulkanPartitioner(float64="cpu")
    model = Wrap(function)
    exported = lower(model, X, partitioner=partitioner)
    found = reasons(partitioner)
    assert found["aten.tanh"] == "float64='cpu' keeps it there"
    assert "rank above 8" in found["aten.neg"]
    assert exported.ops == ["aten.add.Tensor"]
    assert_matches(exported, model, (X,))


def refuse(builder, *args):
    raise UnsupportedError("not today")


@pytest.mark.parametrize(
    ("lowering", "reason"),
    [
        (refuse, "not today"),
        (lambda builder: None, "other arguments"),
        (lambda builder, x: 3, "a number where PyTorch gives float32[2, 8]"),
    ],
)
def test_the_lowering_decides_what_is_accepted(monkeypatch, lowering, reason):
    monkeypatch.setitem(OPERATORS, "aten.relu", replace(OPERATORS["aten.relu"], lower=lowering))
    partitioner = VulkanPartitioner()
    assert lower(mlp(), X, partitioner=partitioner).on_cpu == ["aten::relu.out"]
    assert reason in reasons(partitioner)["aten.relu"]


def test_a_whole_operator_is_kept_unless_it_is_refused(monkeypatch):
    model = mlp()
    assert export(model, X).ops == ["aten.linear", "aten.relu", "aten.linear"]
    monkeypatch.setitem(OPERATORS, "aten.linear", replace(OPERATORS["aten.linear"], lower=refuse))
    exported = lower(model, X, route="transform_and_lower")
    assert "aten.addmm" in [node.op for node in exported.graph.nodes]
    assert_matches(exported, model, (X,))


def test_constants_shared_across_delegates_reach_each_of_them():
    def function(self, x):
        mask = torch.arange(4) * 0.5
        hidden = torch.cat([x @ self.weight.T + mask, self.row]).relu()
        shift = (self.row @ self.weight).relu()
        return torch.cat([hidden @ self.weight.T + mask, self.row]), mask.relu() + x.relu() + shift

    model = Wrap(function, weight=nn.Parameter(torch.randn(4, 4)), row=torch.randn(1, 4))
    exported = export(model, X, block="relu")
    assert len(exported.graphs) == 2
    assert_matches(exported, model, (X,))


def test_sizes_used_on_both_sides_of_a_split():
    def function(self, x):
        rows = x.shape[0]
        return (x * rows).relu().reshape(rows * 2, 2) + 1

    model = Wrap(function)
    shapes = (({0: torch.export.Dim("rows", min=1, max=6)},),)
    exported = export(model, X, block="relu", dynamic_shapes=shapes)
    assert_matches(exported, model, (X,), (torch.randn(5, 4),))


def test_state_read_and_written_in_different_delegates_stays_outside():
    def function(self, x):
        hidden = (self.total + x * self.gain).relu()
        self.total.copy_(hidden * 2)
        return hidden - 1

    model = Wrap(function, total=torch.ones(2, 4), gain=nn.Parameter(torch.ones(4)))
    exported = export(model, X, block="relu")
    assert not exported.held(Role.STATE)
    assert_matches(exported, model, (X,), (X,), (-X,))


def test_item_stays_on_the_gpu():
    model = Wrap(lambda self, x, n, big: (x * n.item(), big + big.item(), x > n.item()))
    inputs = (X, torch.tensor([0.5]), torch.tensor(2**40 + 1))
    exported = export(model, *inputs)
    assert exported.graph
    assert_matches(exported, model, inputs, (X, torch.tensor([-1.0]), torch.tensor(7)))

    def sized(self, x, n):
        count = n.item()
        torch._check(count >= 1)
        torch._check(count <= 4)
        return x.relu()[:, :count]

    model = Wrap(sized)
    exported = export(model, X, torch.tensor(2))
    assert exported.graph
    assert_matches(exported, model, (X, torch.tensor(3)))
