import os
from collections import namedtuple

import numpy as np
import pytest
import torch
from exporting import Exported, Wrap, assert_matches, export, lower
from torch import nn
from torch.export import Dim

import vkdelegate
from vkdelegate import ExportError, InputError
from vkdelegate.format.graph import Extent, Role, Symbol

X = torch.linspace(-2, 2, 8).reshape(2, 4)


def test_a_file_holds_the_same_bytes_every_time(tmp_path):
    model = nn.Linear(4, 3)
    assert vkdelegate.export(model, X.numpy(), tmp_path / "model.pte") is None
    data = (tmp_path / "model.pte").read_bytes()
    assert data == vkdelegate.export(torch.export.export(model, (X,)))
    assert os.listdir(tmp_path) == ["model.pte"]
    assert os.getcwd().encode() not in data


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "model.pte").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ExportError, match="No space left"):
        vkdelegate.export(nn.ReLU(), X, tmp_path / "model.pte")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_external_weights_go_beside_the_program(tmp_path):
    model, x = nn.Linear(128, 128), torch.randn(2, 128)
    vkdelegate.export(model, x, tmp_path / "model.pte", external_weights=True)
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes["model.pte"] < 8192 < 128 * 128 * 4 < sizes["model.ptd"]
    with vkdelegate.load(tmp_path / "model.pte") as loaded:
        torch.testing.assert_close(loaded(x), model(x))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((nn.ReLU(),), {}, "needs example inputs"),
        ((torch.relu, X), {}, "must be a torch.nn.Module"),
        (({},), {}, "must be a torch.nn.Module"),
        ((nn.Linear(3, 3), X), {}, "cannot trace"),
        ((nn.ReLU(), X, "no/such/folder/model.pte"), {}, "folder does not exist"),
        ((nn.ReLU(), X), {"external_weights": True}, "needs a path"),
        ((nn.ReLU(), X), {"precison": "fp16"}, "Unknown option"),
        ((nn.ReLU(), X), {"precision": "fp16", "keep_fp32": ["head"]}, "no such module"),
        ((nn.Linear(4, 3, device="meta"), X.to("meta")), {}, "meta device"),
    ],
)
def test_bad_arguments_are_export_errors(arguments, options, message):
    with pytest.raises(ExportError, match=message):
        vkdelegate.export(*arguments, **options)


def test_examples_leave_no_mark_by_their_layout_or_identity():
    model = Wrap(lambda self, a, b: a - 2 * b)
    a, b = torch.randn(2, 1, 3, 2, 2)
    assert_matches(export(model, a, a), model, (a, b))
    last = a.contiguous(memory_format=torch.channels_last)
    assert export(model, last, b).data == export(model, a, b).data


def test_a_channels_last_model_is_row_major_inside():
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    x = torch.randn(1, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    assert_matches(lower(model, x), model, (x,))


def test_inputs_keep_their_names_and_unused_ones_do_no_harm():
    class Model(nn.Module):
        def forward(self, unused, first, *, second):
            return {"difference": second - first}

    exported = Exported(vkdelegate.export(Model(), (X, X + 1), kwargs={"second": X * 3}))
    assert {exported.graph.values[i].name for i in exported.graph.inputs} == {"first", "second"}
    with exported.load() as loaded:
        torch.testing.assert_close(loaded(X, X, second=X * 3)["difference"], X * 2)


@pytest.mark.parametrize("route", ["to_edge", "transform_and_lower"])
def test_outputs_that_are_inputs_constants_or_repeats(route):
    def function(self, x):
        y = x + self.offset
        return x, self.offset, y, y, torch.arange(3)

    model = Wrap(function, offset=torch.randn(4))
    exported = lower(model, X, route=route)
    assert exported.graph
    assert_matches(exported, model, (X,))


@pytest.mark.parametrize("route", ["to_edge", "transform_and_lower"])
def test_named_tuples_come_back_as_plain_ones(route):
    pair = namedtuple("Pair", "top rest")
    model = Wrap(lambda self, x: pair(x.max(1), [x.topk(2)]))
    with lower(model, X, route=route).load() as loaded:
        torch.testing.assert_close(loaded(X), (tuple(X.max(1)), [tuple(X.topk(2))]))


def test_a_model_may_take_no_input():
    exported = export(Wrap(lambda self: self.count.add_(1) * 2, count=torch.ones(2)))
    assert len(exported.graph.updates) == 1
    with exported.load() as loaded:
        assert [loaded().tolist() for _ in range(3)] == [[4, 4], [6, 6], [8, 8]]


def test_the_first_input_may_be_a_fixed_number():
    model, x = Wrap(lambda self, count, x: (x + count) * 1e5 / 2e5), X.half() / 16 - 3
    exported = export(model, 3, x)
    assert exported.graph.inputs
    assert_matches(exported, model, (3, x), tolerance=1e-3)


def test_tied_weights_are_stored_once():
    embedding, head = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
    head.weight = embedding.weight
    model, ids = nn.Sequential(embedding, head), torch.tensor([[1, 49]])
    exported = lower(model, ids)
    assert [len(data) for data in exported.weights.values()] == [50 * 8 * 4]
    assert_matches(exported, model, (ids,))


def test_unused_weights_are_not_stored():
    model = Wrap(lambda self, x: self.used(x), used=nn.Linear(4, 3), idle=nn.Linear(128, 128))
    model.register_buffer("table", torch.randn(128, 128))
    exported = export(model, X)
    assert len(exported.data) < 128 * 128
    assert_matches(exported, model, (X,))


def test_constants_fold_without_enlarging_or_unpacking_weights():
    def function(self, x):
        table = (torch.arange(4, dtype=torch.float64) / 3).sin().float()
        grown = self.column * self.row
        return (x + table) @ (self.packed.float() * 0.5) @ grown @ (self.square * 2 + 1)

    model = Wrap(
        function,
        packed=torch.randint(-8, 8, (4, 4), dtype=torch.int8),
        column=nn.Parameter(torch.randn(4, 1)),
        row=nn.Parameter(torch.randn(1, 4)),
        square=nn.Parameter(torch.randn(4, 4)),
    )
    exported = export(model, X)
    assert exported.graph
    assert sorted(len(data) for data in exported.weights.values()) == [16, 16, 16, 16, 64]
    assert {"packed", "column", "row"} < set(exported.held())
    assert "square" not in exported.held()
    assert_matches(exported, model, (X,))


def test_numbers_keep_their_value_whatever_type_they_meet():
    def function(self, half, x):
        return half * 1e5, x * np.float64(0.1), torch.maximum(x, self.floor)

    model = Wrap(function, floor=torch.tensor(0.25, dtype=torch.float64))
    inputs = (X.half() / 100, X)
    exported = export(model, *inputs)
    assert exported.graph
    assert_matches(exported, model, inputs, tolerance=1e-3)


def test_bounds_are_the_true_ones_and_sizes_keep_their_relations():
    def function(self, x, y):
        return (x[:, None] * y).reshape(-1), torch.cat([x, y]) * x.shape[0] ** -0.5, y.shape[0]

    n, model = Dim("n", min=1, max=6), Wrap(function)
    exported = export(
        model, torch.ones(3), torch.ones(7), dynamic_shapes=(({0: n}, {0: 2 * n + 1}),)
    )
    graph = exported.graph
    shapes = {graph.values[index].shape for index in graph.inputs + graph.outputs}
    assert shapes == {(Extent(0),), (Extent(0, 2, 1),), (Extent(0, 3, 1),), (Extent(1),), ()}
    assert graph.symbols[0] == Symbol("n", 1, 6)
    assert (graph.symbols[1].lower, graph.symbols[1].upper) == (3, 78)
    assert_matches(exported, model, *((torch.randn(k), torch.randn(2 * k + 1)) for k in (6, 1, 4)))


@pytest.mark.parametrize(
    ("dim", "route", "bounds"),
    [
        (Dim("n", min=2, max=9), "transform_and_lower", (2, 9)),
        (Dim("n", min=1, max=9), "to_edge", (1, 9)),
        (Dim("n", min=3, max=9), "to_edge", (3, 9)),
        (Dim.AUTO, "transform_and_lower", (1, 2**31 - 1)),
    ],
)
def test_lower_bounds_do_not_come_from_tracing(dim, route, bounds):
    exported = lower(nn.ReLU(), torch.ones(4), route=route, dynamic_shapes=({0: dim},))
    assert [(symbol.lower, symbol.upper) for symbol in exported.graph.symbols] == [bounds]


def test_an_assertion_on_sizes_stays_unless_the_bounds_cover_it():
    def function(self, x):
        torch._check(x.shape[0] % 3 != 1)
        torch._check(x.shape[0] <= 100)
        return x + 1

    program = torch.export.export(
        Wrap(function),
        (torch.ones(6),),
        dynamic_shapes=(({0: Dim.DYNAMIC},),),
        prefer_deferred_runtime_asserts_over_guards=True,
    )
    exported = Exported(vkdelegate.export(program))
    assert [node.op for node in exported.graph.nodes].count("aten._assert_scalar") == 1
    with exported.load() as loaded:
        assert loaded(torch.ones(5)).tolist() == [2] * 5
        with pytest.raises(InputError, match="condition"):
            loaded(torch.ones(4))


def test_an_integer_input_keeps_its_bounds():
    model = Wrap(lambda self, x, n: x * n)
    exported = export(model, X, 3, dynamic_shapes=((None, Dim.DYNAMIC(max=8)),))
    assert_matches(exported, model, (X, 8), (X, 1))
    with exported.load() as loaded, pytest.raises(InputError, match="<= 8"):
        loaded(X, 9)


def accumulate(self, x):
    self.h.add_(x)
    return self.h * 2


def return_new_state(self, x):
    y = self.h * 0.5 + x
    self.h.copy_(y)
    return y


def delay(self, x):
    previous = self.h.clone()
    self.h.copy_(x)
    return previous


def write_only(self, x):
    self.h.copy_(x * 3)
    return x + 1


@pytest.mark.parametrize("route", ["to_edge", "transform_and_lower"])
@pytest.mark.parametrize("function", [accumulate, return_new_state, delay, write_only])
def test_state_lasts_between_calls(function, route):
    model = Wrap(function, h=torch.ones(2, 4))
    exported = lower(model, X, route=route)
    if route == "transform_and_lower":
        assert len(exported.graph.updates) == 1
        assert list(exported.held(Role.STATE)) == ["h"]
    assert_matches(exported, model, (X,), (X * 2,), (-X,))


def test_an_update_that_no_result_depends_on_still_happens():
    def function(self, x):
        previous = self.h.relu()
        self.h.copy_((x + 1).relu() * 2)
        self.count.add_(x.relu() + 1)
        return previous

    model = Wrap(function, h=torch.ones(2, 4), count=torch.ones(2, 4))
    assert_matches(export(model, X, block="relu"), model, (X,), (-X,), (X,))

    exported = lower(Wrap(lambda self, x: (self.h.add_(x), x)[1], h=torch.ones(2, 4)), X)
    assert (exported.ops, exported.on_cpu) == (["aten.add.Tensor"], ["aten::copy_"])


@pytest.mark.parametrize("block", [[], ["add"]])
def test_a_changed_input_is_written_back(block):
    exported = export(Wrap(lambda self, x: x.add_(1) * 2), X.clone(), block=block)
    x = X.clone()
    with exported.load() as loaded:
        torch.testing.assert_close((loaded(x), x), ((X + 1) * 2, X + 1))


def test_methods_share_weights_and_state():
    def clear(self):
        self.h.zero_()

    def trace(function, *inputs, size=4):
        return torch.export.export(Wrap(function, h=torch.ones(2, size), layer=layer), inputs)

    layer = nn.Linear(4, 4)
    data = vkdelegate.export(
        {
            "write": trace(lambda self, x: write_only(self, self.layer(x)), X),
            "read": trace(lambda self: self.layer(self.h * 2)),
            "clear": trace(clear),
            "unrelated": trace(accumulate, torch.ones(1), size=1),
        }
    )
    assert sum(len(blob) == 4 * 4 * 4 for blob in Exported(data, "read").weights.values()) == 1
    with vkdelegate.load(data, method="read") as read, torch.no_grad():

        def assert_state(h):
            np.testing.assert_allclose(read(), layer(h * 2), atol=1e-5)

        assert_state(torch.ones(2, 4))
        read.method("write")(X)
        assert read.method("unrelated")(torch.ones(1)).tolist() == [[4], [4]]
        assert_state(layer(X) * 3)
        read.method("clear")()
        assert_state(torch.zeros(2, 4))


def test_state_that_methods_could_not_share_is_an_error():
    def split(self, x):
        self.h.copy_((self.h + x).relu() * 2)
        return x + 1

    methods = {
        function.__name__: torch.export.export(Wrap(function, h=torch.ones(2, 4)), (X,))
        for function in (accumulate, split)
    }
    with pytest.raises(ExportError, match="'h' would be on the GPU in method 'accumulate'"):
        vkdelegate.export(methods, block="relu")
