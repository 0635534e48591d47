"""Export leaves no trace: not in the caller's objects, not in memory, and not in torch."""

import gc
import weakref

import pytest
import torch
from exporting import Wrap, assert_matches, export
from torch import nn
from torch._decomp import decompositions
from torch._subclasses import fake_impls
from torch.export import Dim, _unlift

import vkdelegate
from vkdelegate.pytorch import compat, shortcuts

X = torch.linspace(-2, 2, 8).reshape(2, 4)


@pytest.mark.parametrize(
    "options", [{}, {"block": "relu", "dynamic_shapes": ({0: Dim.AUTO},), "precision": "fp16"}]
)
def test_the_model_is_not_kept_alive(options):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    memory = weakref.ref(model[0].weight.untyped_storage())
    vkdelegate.export(model, X, **options)
    del model
    gc.collect()
    assert memory() is None


def test_the_callers_program_is_not_changed():
    def function(self, x):
        self.total.add_(x)
        return self.total * 3 + self.table + torch.tensor(2.0), x.topk(2)

    model = Wrap(function, total=torch.zeros(2, 4), unused=nn.Linear(2, 2))
    model.table = torch.randn(4, 2).T
    program = torch.export.export(model, (X,))

    def describe():
        tensors = {name: id(t) for name, t in (program.state_dict | program.constants).items()}
        return str(program), tensors, program.call_spec

    before = describe()
    assert vkdelegate.export(program) == vkdelegate.export(program)
    assert describe() == before
    assert not model.total.any()


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_the_callers_module_gains_no_attribute():
    def function(self, x):
        self.last = x * 2
        return self.last

    model = Wrap(function)
    export(model, X)
    assert not hasattr(model, "last")


@pytest.mark.parametrize(("version", "is_repaired"), [("2.11.0", True), ("2.13.0+cpu", False)])
def test_repairs_apply_only_to_the_releases_that_need_them(version, is_repaired, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    original = decompositions.one_layer_lstm
    with compat.repaired_shapes():
        assert (decompositions.one_layer_lstm is not original) == is_repaired
    assert decompositions.one_layer_lstm is original


def test_bincount_has_its_type_under_a_release_that_gives_it_the_labels(monkeypatch):
    rules, bincount = fake_impls.op_implementations_dict, torch.ops.aten.bincount.default
    rule = rules[bincount]
    monkeypatch.setitem(rules, bincount, lambda *given: rule(*given).to(given[2].dtype))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0"))
    model = Wrap(lambda self, labels, x: (labels.bincount(), labels.bincount(x) + 1))
    inputs = torch.tensor([0, 2, 2, 5], dtype=torch.int32), X[0]
    assert_matches(export(model, *inputs), model, inputs)


def test_patches_survive_missing_names(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0"))
    monkeypatch.delattr(decompositions, "one_layer_lstm")
    monkeypatch.setitem(shortcuts.SHORTCUTS, "torch._gone.function", None)
    monkeypatch.setattr(compat, "_SYMBOLIC_NUMBER", "torch.fx.Gone")
    assign = _unlift._assign_attr
    model = Wrap(lambda self, x: x + 5 if x.shape[0] == 1 else x * 2)
    exported = export(model, X, dynamic_shapes=(({0: Dim.AUTO},),))
    assert _unlift._assign_attr is assign
    assert not hasattr(decompositions, "one_layer_lstm")
    assert_matches(exported, model, (torch.randn(3, 4),))
    with exported.load() as loaded, pytest.raises(vkdelegate.InputError, match="!= 1"):
        loaded(X[:1])
