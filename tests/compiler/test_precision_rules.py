"""The rules of "fp16". Examples are tame, so that only the graph can show what needs float32."""

import copy

import pytest
import torch
import torch.nn.functional as F
from exporting import Exported, Wrap, assert_matches, export
from torch import nn

import vkdelegate
from vkdelegate.format.graph import Role

X = torch.linspace(-1, 1, 64).reshape(2, 32)


def export_half(function, *inputs, **members):
    model = Wrap(function, **members)
    return model, export(copy.deepcopy(model), *inputs, precision="fp16")


def test_totals_keep_small_steps_however_they_are_added():
    def function(self, x, rows):
        index = rows[:, None].expand(1, 4)
        self.scattered.scatter_(0, index, x, reduce="add")
        self.reduced.scatter_reduce_(0, index, x, "sum")
        self.indexed.index_add_(0, rows, x)
        self.put.index_put_((rows,), x, accumulate=True)
        self.clamped.copy_((self.clamped + x / 2048).clamp(-2, 2))
        newest = self.late + x
        self.late.copy_(self.early)
        self.early.copy_(newest)
        return [self.get_buffer(name) - 2048 for name in names], (self.clamped - 1) * 2048

    names = ("scattered", "reduced", "indexed", "put", "early", "late")
    totals = {name: torch.full((4, 4), 2048.0) for name in names}
    inputs = torch.full((1, 4), 0.5), torch.tensor([1])
    model, exported = export_half(function, *inputs, **totals, clamped=torch.ones(4, 4))
    assert_matches(exported, model, *[inputs] * 4)


def test_a_total_may_pass_through_two_methods():
    def add(self, x):
        self.draft.copy_(self.total + x)
        return x * 2

    def commit(self, x):
        self.total.copy_(self.draft)
        return x * 2

    def trace(function):
        state = {"total": torch.full((2, 32), 2048.0), "draft": torch.zeros(2, 32)}
        return torch.export.export(Wrap(function, **state), (X,))

    data = vkdelegate.export({"add": trace(add), "commit": trace(commit)}, precision="fp16")
    assert [value.stored for value in Exported(data, "add").held(Role.STATE).values()] == [None] * 2
    assert not any(node.half for node in Exported(data, "add").graph.nodes if "add" in node.op)


def test_a_division_by_some_sum_is_no_norm():
    def function(self, counts, weights):
        x = counts.float()
        return (
            x / weights.sum(),
            x * weights.pow(2).mean().rsqrt(),
            x / x.sum(),  # the terms cancel
            x / x[2:].norm(),
            x * x / x.norm(),
            x[:1].expand(3).add(weights) / x[:1].expand(3).add(weights).std(),
            (weights * 16).exp() / (-weights).exp().sum(),
        )

    model, exported = export_half(function, torch.tensor([3, 2, 1]), torch.tensor([0.1, 0.2, 0.3]))
    inputs = torch.tensor([200_000, -200_000, 1]), torch.tensor([0.25, 0.75, 0.5])
    assert_matches(exported, model, inputs)


def test_every_usual_way_to_write_a_norm_is_one():
    def function(self, positions):
        x = positions.float()
        mean, mask = x.mean(-1, keepdim=True), (x > 3).float()
        terms = (x / 1e5).exp() * mask
        norms = (
            F.normalize(x, dim=-1),
            x / x.abs().sum(-1, keepdim=True),
            x * (x.square().sum(-1, keepdim=True) / 32 + 1e-6).pow(-0.5),
            x * (torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * self.gain),
            self.gain * (x - mean) / (x.std(-1, keepdim=True) + 1e-6),
            (x - mean) / torch.sqrt((x - mean).pow(2).mean(-1, keepdim=True) + 1e-6),
            (x / 1e5).exp() / (x / 1e5).exp().sum(-1, keepdim=True),
            terms / terms.sum(-1, keepdim=True),
        )
        return [self.layer(each) for each in norms]

    positions = torch.arange(64).reshape(2, 32)
    model, exported = export_half(function, positions, gain=torch.rand(32), layer=nn.Linear(32, 4))
    assert [node.half for node in exported.graph.nodes if node.op == "aten.linear"] == [True] * 8
    assert_matches(exported, model, (positions * 3000,), tolerance=5e-3)


def test_a_diffusion_schedule_is_not_rounded():
    def function(self, x, t, given):
        now, before = self.alphas[t + 1].view(-1, 1), self.alphas.gather(0, t).view(-1, 1)
        return (
            x / (1 - before).sqrt(),
            x * ((1 - now / before) / (1 - now)),
            x / (1 - self.both[t][:, 1:]).sqrt(),
            x * ((1 - given * given.sqrt()) * 1e4),
        )

    alphas = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0)
    tables = {"alphas": alphas, "both": torch.stack([alphas, alphas], 1)}
    model, exported = export_half(function, X, torch.tensor([500]), alphas[500], **tables)
    assert_matches(exported, model, (X, torch.tensor([0]), alphas[0]), tolerance=5e-3)


def test_what_comes_near_a_pole_is_not_rounded_onto_it():
    def function(self, x):
        return (
            torch.log(1 - torch.sigmoid(x * 9)),
            torch.log(torch.softmax(x * 20, -1)),
            torch.atanh(torch.tanh(x * 5)),
            torch.acos(x * 0.9999),
            x / (1 - x * 0.9999),
            (1 - x * 0.9999) ** -0.5,
        )

    model, exported = export_half(function, X / 100)
    assert_matches(exported, model, (X,), tolerance=5e-3)


@pytest.mark.parametrize("block", [(), "abs"])
def test_an_input_changed_in_place_keeps_what_is_not_written(block):
    def function(self, rows, sliced, clamped, index, row):
        rows.index_copy_(0, index, row.abs())
        sliced[1] = row[0]
        clamped.clamp_(-2, 2)
        return row * 2

    def inputs():
        return *torch.full((3, 8, 4), 1.2345678).unbind(), torch.tensor([1]), torch.ones(1, 4)

    model, found, expected = Wrap(function), inputs(), inputs()
    examples = [each.clone() for each in found]
    with export(model, *examples, precision="fp16", block=block).load() as loaded:
        loaded(*found)
    model(*expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_integers_that_are_moved_among_floats_stay_whole():
    def function(self, x, counts):
        return torch.cat([x, counts]), torch.where(x > 0, x, counts), x.clone().copy_(counts) + 1

    counts = torch.arange(64).reshape(2, 32)
    model, exported = export_half(function, X, counts)
    assert_matches(exported, model, (X, counts * 2049), tolerance=0)


@pytest.mark.parametrize(("dtype", "on_cpu"), [(torch.float16, False), (torch.bfloat16, True)])
def test_an_item_is_not_rounded_to_the_other_operands_type(dtype, on_cpu):
    def function(self, x, scale, count):
        number, whole = scale.item(), count.item()
        one = x[0]
        return (
            *(x * number, number * x, x * 6e4 / number, x * whole, x * 6e4 / whole),
            *(one * number, one * whole, one * 1e5, *([x * (number * 2)] if on_cpu else [])),
        )

    model = Wrap(function)
    inputs = torch.full((4,), 0.01, dtype=dtype), torch.tensor(100_200.0), torch.tensor(100_200)
    with export(model, *inputs).load() as loaded:
        torch.testing.assert_close(loaded(*inputs), model(*inputs), rtol=0, atol=0)
