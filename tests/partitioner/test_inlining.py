"""What export does with the bodies of branches and loops."""

import re
from dataclasses import replace

import pytest
import torch
from exporting import Wrap, assert_matches, export, lower
from flows import cond, loop, scan
from torch import nn

import vkdelegate
from vkdelegate.api.inspector import Inspector
from vkdelegate.compiler.compiler import Compiler
from vkdelegate.format import flow
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Ref
from vkdelegate.format.target import Target
from vkdelegate.pytorch.verify import compare

X = torch.arange(12.0).view(4, 3) / 4 + 1


def test_weights_inside_are_quantized_and_read_as_they_are_stored():
    def forward(self, x):
        x = cond(x.sum() > 0, lambda x: self.one(x).relu(), lambda x: self.two(x), x)
        step = lambda n, x: (n + 1, self.two(x).tanh())  # noqa: E731
        return loop(lambda n, x: n < 2, step, torch.tensor(0), x)

    model, x = Wrap(forward, one=nn.Linear(32, 32), two=nn.Linear(32, 32)), torch.rand(1, 32)
    exported = export(model, x, precision="fp16", quantize="int8")
    assert {exported.held()[f"{name}.weight"].dtype for name in ("one", "two")} == {DType.INT8}
    assert_matches(exported, model, (x,), (-x,), tolerance=2e-2)
    with exported.load() as loaded, Inspector(loaded).watching() as calls:
        loaded(x)
        kernels = [each.kernel for call in calls for each in call.executable.dispatches]
    assert sum(name.startswith("projection") for name in kernels) == 4


def test_fp16_keeps_what_adds_up_or_grows_large():
    def forward(self, x):
        def step(carry, row):
            total, grown = carry
            return (total + self.small(row), self.twice(grown)), total * 1

        (total, grown), _ = scan(step, (x[0] + 3000, x[0] * 1), x)
        return total, grown, cond(x.sum() > 0, lambda x: x * 1, lambda x: self.huge(x), x)

    layers = {name: nn.Linear(32, 32, bias=False) for name in ("small", "twice", "huge")}
    model, x = Wrap(forward, **layers), torch.ones(18, 32)
    for name, scale in ("small", 0.25), ("twice", 2), ("huge", 60_000):
        layers[name].weight.data = torch.eye(32) * scale
    with pytest.warns(UserWarning, match="overflow float16"):
        exported = export(model, x, precision="fp16")
    assert exported.held()["small.weight"].stored is DType.FLOAT16
    assert_matches(exported, model, (x,), (x * 2,))
    with exported.load() as loaded, pytest.raises(vkdelegate.InputError, match=r"huge.*float16"):
        loaded(x * -2)


def test_they_are_found_inside_other_contexts():
    def forward(self, x):
        with torch.no_grad():
            x = cond(x.sum() > 0, torch.sin, torch.cos, x)
        with torch.autocast("cpu", enabled=False):
            return cond(x[0, 0] > 0, torch.exp, torch.neg, x)

    exported = export(Wrap(forward), X)
    assert [node.op for node in exported.graph.nodes].count(flow.COND) == 2
    assert_matches(exported, Wrap(forward), (X,), (-X,))


def test_only_a_branch_that_the_gpu_cannot_run_stays_on_the_cpu():
    def forward(self, x):
        x = cond(x.sum() > 0, torch.sin, torch.cos, x)
        return cond(x[0, 0] > 0, torch.exp, torch.neg, x)

    partitioner = vkdelegate.VulkanPartitioner(block=["exp"])
    exported = lower(Wrap(forward), X, route="transform", partitioner=partitioner)
    (refusal,) = partitioner.report.refused
    assert re.search(r"only whole: it holds aten.exp at \w+.py:\d+, .* block list", refusal.reason)
    assert exported.ops.count(flow.COND) == 1
    assert_matches(exported, Wrap(forward), (X,), (X * 4,))


@pytest.fixture(scope="module")
def graph():
    def forward(self, x):
        return scan(lambda c, r: (cond(r[0] > 0, torch.sin, torch.cos, c), r * 2), x[0] * 1, x)

    return export(Wrap(forward), X).graph


def _first(graph, op):
    return next(node for node in graph.nodes if node.op == op)


@pytest.mark.parametrize(
    ("op", "change"),
    [
        (flow.COND, lambda graph, args: args[:3]),
        (flow.COND, lambda graph, args: (*args[:3], *args[1:3])),
        (flow.COND, lambda graph, args: (*args[:2], args[4], args[3], args[2])),
        (flow.COND, lambda graph, args: (*args[:4], ())),
        (flow.SCAN, lambda graph, args: (Ref(graph.inputs[0]), *args[1:])),
        (flow.SCAN, lambda graph, args: (*args[:2], 3)),
        (flow.SCAN, lambda graph, args: (args[0], (1, 2), args[2])),
        (flow.ENTER, lambda graph, args: (args[0], ())),
    ],
)
def test_damaged_markers_are_refused(graph, op, change):
    node = _first(graph, op)
    nodes = [replace(n, args=change(graph, n.args)) if n is node else n for n in graph.nodes]
    with pytest.raises(vkdelegate.FormatError, match="damaged"):
        Compiler(Target()).prepare(replace(graph, nodes=nodes))


def test_a_value_may_not_leave_its_body(graph):
    leaking = replace(graph, outputs=list(_first(graph, "aten.sin").outputs))
    with pytest.raises(vkdelegate.FormatError, match="outside the branch"):
        Compiler(Target()).prepare(leaking)


def test_modules_inside_go_by_their_names():
    def forward(self, x):
        return cond(x.sum() > 0, lambda x: self.rnn(self.one(x))[0] * 1, lambda x: self.two(x), x)

    model = Wrap(forward, one=nn.Linear(3, 3), two=nn.Linear(3, 3), rnn=nn.RNN(3, 3))
    exported = export(model, X, precision="fp16", keep_fp32=["one", nn.RNN])
    assert [name for name, value in exported.held().items() if value.stored] == ["two.weight"]
    assert_matches(exported, model, (X,))


def test_a_loop_changes_in_place_only_what_is_its_own():
    def step(x):
        x[0] += 50
        return (x.clone(),)

    def forward(self, x):
        return loop(lambda x: x.sum() < 200, step, x.clone() if self.clones else x)

    model = Wrap(forward, clones=True)
    assert_matches(export(model, X), model, (X,))
    with pytest.raises(vkdelegate.ExportError, match="Give the loop a clone"):
        export(Wrap(forward, clones=False), X.clone())


def test_verify_looks_past_them():
    def forward(self, x):
        (x,) = loop(lambda x: x.sum() < 50, lambda x: (x * 2,), x)
        return scan(lambda c, r: (c + r, cond(r[0] > 4, torch.sin, torch.cos, c)), x[0] * 1, x)

    model = Wrap(forward)
    with export(model, X).load() as loaded:
        result = compare(Wrap(lambda self, x: model(x + 1)), loaded, (X,), {}, None)
    assert not result.ok
    assert "Every GPU layer agrees" in result.detail


def test_a_loop_cannot_stay_on_the_cpu():
    model = Wrap(lambda self, x: loop(lambda x: x.sum() < 50, lambda x: (x.exp(),), x))
    with pytest.raises(vkdelegate.ExportError, match=r"^The while_loop at \w+.py:\d+ .* aten.exp"):
        export(model, X, block=["exp"])
