"""Branches and loops, from export to results."""

import _thread
import copy
import threading

import flows
import pytest
import torch
from exporting import Wrap, assert_matches, export
from flows import cond, each, loop, scan
from torch import nn
from torch.export import Dim

import vkdelegate
from vkdelegate.api.inspector import Inspector
from vkdelegate.compiler import flow
from vkdelegate.format.target import Quirk

X = torch.arange(12.0).view(4, 3) / 4 + 1
ANY_LENGTH = (({0: Dim("n", max=9)},),)
ON_GPU = {"native": ["baseline"], "max_turns": 3}


def phases(loaded, *inputs):
    with Inspector(loaded).watching() as calls:
        loaded(*inputs)
    return calls


@pytest.fixture(scope="module", params=[{}, ON_GPU], ids=["by the host", "unrolled"])
def guarded(request):
    model = flows.guarded()
    return model, export(model, *flows.guarded_calls()[0], **request.param)


def test_a_branch_that_is_not_taken_has_no_effect(guarded, level):
    model, exported = guarded
    assert exported.graph.updates
    assert_matches(exported, copy.deepcopy(model), *flows.guarded_calls())


def test_a_branch_that_is_taken_reports_its_faults(guarded):
    (x, ids), (_, bad), _ = flows.guarded_calls()
    with guarded[1].load() as loaded:
        with pytest.raises(vkdelegate.InputError, match="index"):
            loaded(x, bad)
        assert loaded(x, ids)[1] == 4


@pytest.mark.parametrize("options", [{}, ON_GPU | {"native_sizes": [2, 3]}], ids=["", "unrolled"])
def test_they_nest(options):
    model, calls = flows.nested(), flows.nested_calls()
    exported = export(model, *calls[0], dynamic_shapes=ANY_LENGTH, **options)
    assert_matches(exported, model, *calls)
    with exported.load() as loaded:
        assert (len(phases(loaded, *calls[0])) == 1) == bool(options)


def test_a_branch_on_data_stays_on_the_gpu(quirks):
    def forward(self, x):
        left, right = (lambda h: self.left(h).relu()), (lambda h: self.right(h).tanh())
        return cond(x.mean() > 0, left, right, self.stem(x))

    model = Wrap(forward, **{name: nn.Linear(3, 3) for name in ("stem", "left", "right")})
    exported = export(model, X)
    quirks(Quirk.NEEDS_BAKED_CONSTANTS, Quirk.STALLS_ON_BRANCHES)
    assert_matches(exported, model, (X,), (-X,))
    with exported.load() as loaded:
        (call,) = phases(loaded, X)
        steps = {node.step.layer: node.step for node in call.compute_graph().nodes}
    assert steps["stem"].scope.guard is None
    assert steps["left"].scope.guard is not None
    assert steps["right"].scope.guard is not None


def test_sizes_decide_when_compiling():
    def forward(self, x):
        tall = cond(x.shape[0] > 4, lambda x: x[:2] @ self.weight, lambda x: x * 2, x)
        return tall, each(lambda row: row.softmax(0), x), scan(lambda c, r: (c + r, c > 1), x[0], x)

    model = Wrap(forward, weight=torch.randn(3, 3))
    exported = export(model, X, dynamic_shapes=ANY_LENGTH)
    assert_matches(exported, model, (X,), (torch.randn(6, 3),))
    with exported.load() as loaded:
        (call,) = phases(loaded, X)
        assert not any(
            "gemm" in d.kernel or "matvec" in d.kernel for d in call.executable.dispatches
        )


def test_numbers_and_sizes_from_data():
    def forward(self, x):
        def add_row(i, total):
            torch._check(i >= 0)
            torch._check(i < 4)
            return i + 1, total + x[i] * i

        kept = x[x[:, 0] > 2]
        return (
            loop(lambda i, total: i < x.shape[0], add_row, 0, torch.zeros(3)),
            cond(kept.shape[0] > 0, lambda k: (k.sum(0), 1), lambda k: (torch.ones(3), 2), kept),
            cond(x.sum() > 0, lambda x: x[0] * 2, lambda x: x[:, 0] + 1, x),
        )

    model = Wrap(forward)
    assert_matches(export(model, X), model, (X,), (-X,))


def test_a_long_scan_is_left_to_the_host(monkeypatch):
    model = Wrap(lambda self, x: scan(lambda c, r: (c * 0.5 + r, c.sum().bfloat16()), x[0] * 0, x))
    exported = export(model, X, dynamic_shapes=ANY_LENGTH)
    monkeypatch.setattr(flow, "MOST_TURNS", 3)
    assert_matches(exported, model, (X,), (X[:3],))
    with exported.load() as loaded:
        assert [len(phases(loaded, x)) for x in (X[:3], X)] == [1, 6]


def doubling():
    return Wrap(lambda self, x: loop(lambda x: x.sum() < 100, lambda x: (x * 2,), x))


@pytest.mark.parametrize("options", [{"max_turns": 3}, ON_GPU], ids=["by the host", "unrolled"])
def test_a_loop_has_a_limit(options):
    model = doubling()
    with export(model, X, **options).load() as loaded:
        with pytest.raises(vkdelegate.InputError, match=r"loop at \w+.py:\d+ .* max_turns=3"):
            loaded(X / 4)
        for x in X / 2, X * 9:  # three turns, and none
            torch.testing.assert_close(loaded(x), model(x))


def test_a_loop_obeys_ctrl_c():
    model = doubling()
    with export(model, X, max_turns=10**12).load() as loaded:
        loaded(X)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, _thread.interrupt_main).start()
            loaded(X * 0)
        torch.testing.assert_close(loaded(X), model(X))


def test_native_needs_a_limit_that_can_be_unrolled():
    with pytest.raises(vkdelegate.ExportError, match=r"loop at .*10,000 turns.*`max_turns`"):
        export(doubling(), X, native=["baseline"])


@pytest.mark.parametrize("limit", [-1, 2.0, True, None])
def test_the_limit_is_a_whole_number(limit):
    with pytest.raises(vkdelegate.ExportError, match="max_turns must be"):
        export(doubling(), X, max_turns=limit)


def test_each_turn_draws_anew():
    def forward(self, x):
        once = torch.rand(3)
        _, rows = scan(lambda c, r: (c + r, torch.stack([torch.rand(3), once])), x[0] * 0, x)
        step = lambda n, old, new: (n + 1, new.clone(), torch.rand(3))  # noqa: E731
        return rows, *loop(lambda n, *_: n < 2, step, torch.tensor(0), x[0], x[1] * 1)[1:], once

    with export(Wrap(forward), X).load() as loaded:
        rows, old, new, once = loaded(X)
    assert torch.cat([rows[:, 0].flatten(), old, new, once]).unique().numel() == 21
    assert (rows[:, 1] == once).all()
