"""Random numbers through export and `load`."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exporting import Exported, Wrap, export
from sampling import assert_independent, assert_same_distribution
from torch import distributions, nn
from torch.export import Dim

import vkdelegate
from vkdelegate.ops import OPERATORS

X = torch.zeros(4000)


def noises(self, x):
    """Like calls, some of them on constants alone."""
    on_constants = [torch.normal(self.mean, 1.0) for _ in range(2)]
    return torch.randn(4000), torch.randn(4000), *on_constants, torch.empty(4000).normal_() + x


@pytest.fixture(scope="module")
def two_methods():
    program = torch.export.export(Wrap(noises, mean=X.clone()), (X,))
    return vkdelegate.export({"forward": program, "twin": program})


def test_operators_methods_and_calls_are_independent(two_methods):
    assert Exported(two_methods).graph
    with vkdelegate.load(two_methods, seed=1) as model:
        assert_independent(*model(X), *model.method("twin")(X), *model(X))


def test_a_seed_repeats_a_run(two_methods, monkeypatch):
    def run(model):
        return torch.stack([*model(X), *model(X)])

    def first_run(**options):
        with vkdelegate.load(two_methods, **options) as model:
            first = run(model)
            model.reset_state()
            assert torch.equal(run(model), first)
        return first

    monkeypatch.delenv("VKDELEGATE_SEED", raising=False)
    seeded = first_run(seed=7)
    assert_independent(seeded, first_run(seed=8), first_run(seed=7 + 2**32))
    assert not torch.equal(first_run(), first_run())
    with vkdelegate.load(two_methods, seed=np.int64(7)) as model:
        assert torch.equal(run(pickle.loads(pickle.dumps(model))), seeded)
    monkeypatch.setenv("VKDELEGATE_SEED", "7")
    assert torch.equal(first_run(), seeded)


def test_a_bad_seed_is_refused(two_methods, monkeypatch):
    for seed in (-1, 2**64, 1.5, "3", True):
        with pytest.raises(vkdelegate.InputError, match="seed must be a whole number"):
            vkdelegate.load(two_methods, seed=seed)
    monkeypatch.setenv("VKDELEGATE_SEED", "many")
    with pytest.raises(vkdelegate.InputError, match="VKDELEGATE_SEED must be"):
        vkdelegate.load(two_methods)


def test_two_delegates_are_independent():
    model = Wrap(lambda self, x: (first := torch.rand_like(x), torch.rand_like(first.sin())))
    exported = export(model, X, block="sin")
    assert len(exported.graphs) == 2
    with vkdelegate.load(exported.data, seed=0) as loaded:
        first = loaded(X)
        assert_independent(*first, *loaded(X))
        loaded.reset_state()
        assert all(map(torch.equal, loaded(X), first))


def samplers(self, x):
    logits = torch.stack([x, x * 2, x - 1], -1)
    spread = torch.eye(3) * x[0] + 0.5
    return (
        x.clone().uniform_(-1, 2),
        x.clone().bernoulli_(x / 4),
        x.long().random_(3, 9),
        F.dropout(x, 0.25),
        F.dropout1d(x[:, None], 0.6),
        F.rrelu(-x, training=True),
        F.gumbel_softmax(logits, 0.5)[:, 0],
        F.gumbel_softmax(logits, hard=True).argmax(-1),
        distributions.Categorical(logits=logits).sample(),
        distributions.Normal(x, x).rsample(),
        distributions.Beta(x, x / 2).sample(),
        distributions.Binomial(x * 20, x / 4).sample(),
        distributions.NegativeBinomial(x * 9, x / 4).sample(),
        distributions.MultivariateNormal(logits, spread).sample().sum(-1),
    )


def test_samplers_are_one_delegate_at_any_size():
    model, x = Wrap(samplers), torch.full((10_000,), 1.5)
    exported = export(model, x[:7], dynamic_shapes=(({0: Dim.AUTO},),))
    assert exported.graph
    with vkdelegate.load(exported.data, seed=0) as loaded:
        for at, (found, expected) in enumerate(zip(loaded(x), model(x), strict=True)):
            assert_same_distribution(found, expected, at)
    with pytest.raises(ValueError, match="scale"):  # export has left torch's checks on
        distributions.Normal(0, -1)


def test_a_cold_choice_is_certain(baseline):
    head, x = nn.Linear(8, 20), torch.randn(3, 8)
    model = Wrap(lambda self, x: torch.multinomial((self.head(x) * 1e5).softmax(-1), 1), head=head)
    with export(model, x, native=True).load() as loaded:
        assert torch.equal(loaded(x), head(x).argmax(-1, keepdim=True))
        with pytest.raises(vkdelegate.Error, match="infinite or NaN"):
            loaded(x * torch.nan)


def test_fp16_does_not_round_a_draw():
    model = Wrap(lambda self, x: torch.rand_like(x).sort().values)
    with vkdelegate.load(export(model, X, precision="fp16").data, seed=0) as loaded:
        assert len(loaded(X).unique()) > 0.99 * len(X)


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(8, 4), nn.Linear(4, 8)

    def forward(self, x):
        mean = self.encode(x)
        return self.decode(mean + torch.randn_like(mean)).tanh(), torch.rand(2)


def test_verify_gives_both_sides_the_same_draws(monkeypatch):
    model, x = Variational(), torch.randn(5, 8)
    result = vkdelegate.verify(model, x)
    assert result.ok and "draws random numbers" in str(result)
    monkeypatch.setitem(OPERATORS, "aten.tanh", OPERATORS["aten.sin"])
    result = vkdelegate.verify(model, x)
    assert (result.ok, result.op) == (False, "aten.tanh")


def test_a_generator_of_the_models_own_is_refused():
    model = Wrap(lambda self, x: x + torch.randn(4000, generator=self.own), own=torch.Generator())
    with pytest.raises(vkdelegate.ExportError, match="load a seed"):
        export(model, X)


def test_each_turn_of_a_loop_draws_anew():
    def walk(self, x):
        return torch._higher_order_ops.scan(
            lambda n, row: (n + 1, row + torch.rand(1000)), x[0, 0], x
        )[1]

    rows = X.view(4, 1000)
    with vkdelegate.load(export(Wrap(walk), rows).data, seed=0) as loaded:
        assert_independent(*loaded(rows), *loaded(rows))
